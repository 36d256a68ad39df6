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
  StoredAdapter(const Path& folder, const Config& base);

  [[nodiscard]] const Path& folder() const { return folder_; }
  /// The base with these adapters. Stored embeddings may give it more tokens, or a head of its own.
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool has(const Parameter& parameter) const {
    return stored_names_.contains(parameter.name());
  }
  /// Whether every block has the adapters that any has.
  [[nodiscard]] bool covers_all_blocks() const { return covers_all_blocks_; }
  [[nodiscard]] Tensor read(const Parameter& parameter) const;

 private:
  using Names = std::map<std::string, std::string>;
  void find_embeddings(Names& unused);
  void find_adapters(Names& unused, const std::vector<std::string>& target_modules);

  Path folder_;
  SafetensorsReader reader_;
  Config config_;
  Names stored_names_;  ///< By `Parameter::name`.
  bool covers_all_blocks_ = true;
};

/// Writes a LoRA model's trainable parameters, in fp32, as a folder that PEFT opens.
void write_peft_adapter(const WeightSource& weights, const AdapterBase& base, const Path& folder);

}  // namespace kiln
