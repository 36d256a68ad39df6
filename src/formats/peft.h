#pragma once

#include "formats/adapter_base.h"
#include "formats/peft_config.h"
#include "formats/safetensors.h"

namespace kiln {

inline constexpr const char* kAdapterWeightsName = "adapter_model.safetensors";

[[nodiscard]] bool is_adapter_folder(const Path& folder);

/// The tensors in a PEFT folder, each checked against the base's config.
class StoredAdapter {
 public:
  StoredAdapter(const Path& folder, Config base);

  [[nodiscard]] const Path& folder() const { return folder_; }
  /// The base with these adapters. Stored embeddings may give it other tokens, or a head of its
  /// own. `trains_embeddings` stands for any change to those tables that `token_rows` cannot.
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool has(const Parameter& parameter) const {
    return stored_names_.contains(parameter.name());
  }
  /// Whether every block has the adapters that any has, and no other matrix has one.
  [[nodiscard]] bool covers_all_blocks() const { return covers_all_blocks_; }
  /// Whether the base needs no change but for `token_rows`.
  [[nodiscard]] bool leaves_base() const {
    return !config_.lora.trains_embeddings && layer_projection_.a.empty();
  }
  [[nodiscard]] Tensor read(const Parameter& parameter) const;
  /// The base's tensor for a parameter that the adapter does not have. The embedding and the head
  /// get its changes to them.
  [[nodiscard]] Tensor applied_to(const Parameter& parameter, Tensor base) const;

 private:
  using Names = std::map<std::string, std::string>;
  /// The stored names of what an adapter has for the embedding or for the head. Any may be empty.
  struct Table {
    std::string whole{};
    std::string a{}, b{};  ///< LoRA.
    std::string rows{};    ///< The trained rows of `tokens`.
    std::vector<int32_t> tokens{};
  };

  Table find_table(Names& unused, const Parameter& table, const PeftConfig& file) const;
  void find_embeddings(Names& unused, const PeftConfig& file);
  void add_new_tokens();
  [[nodiscard]] bool keeps_tie(const PeftConfig& file) const;
  void check(const Table& table, bool is_head) const;
  void find_adapters(Names& unused, const std::vector<std::string>& target_modules);
  void find_layer_projection(Names& unused);
  void pass_over_untrained(Names& unused) const;

  Path folder_;
  SafetensorsReader reader_;
  Config config_;
  Names stored_names_;  ///< By `Parameter::name`.
  Table embedding_, head_, layer_projection_;
  bool covers_all_blocks_ = true;
};

/// Writes a LoRA model's trainable parameters, in fp32, as a folder that PEFT opens.
void write_peft_adapter(const WeightSource& weights, const AdapterBase& base, const Path& folder);

}  // namespace kiln
