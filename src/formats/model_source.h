#pragma once

#include <optional>

#include "formats/hub.h"
#include "formats/peft.h"
#include "formats/text_files.h"

namespace kiln {

inline constexpr const char* kBaseHelp =
    "For an adapter: the model to put it on, if not the one that it names, such as the plain "
    "version of a 4-bit base";

/// What a --model SPEC names: a preset, a shape, a config.json, an llm.c file, a Hugging Face
/// folder or id, a PEFT folder, a run directory, or RUN/best. Making one reads no weights, and
/// downloads only a config, unless it is an adapter. A run may remove the folder afterwards.
class ModelSource {
 public:
  /// `base`, if it is given, takes the place of the base that an adapter names.
  explicit ModelSource(const std::string& spec, const std::string& base = "");
  /// The preset, even if there is a folder of its name.
  [[nodiscard]] static ModelSource of_k_preset(int64_t depth, int64_t vocab);

  /// Serves a shape that names no vocabulary.
  void set_default_vocab(int64_t vocab);
  /// Adds rows to the embedding, and to the head. See `with_vocab`.
  void grow_vocab(int64_t vocab);
  /// Downloads the weights of a model on the hub. They may turn out to have a head of their own, so
  /// `config` is final only after this.
  void fetch();
  /// Whether reading the weights needs no download.
  [[nodiscard]] bool is_fetched() const { return !hub_ || stored_.read; }

  /// Puts the adapter in a PEFT folder on this model, in the place of any that it has.
  void attach_adapter(const Path& folder);
  /// This model with the adapter that a --model SPEC names, whichever base that adapter names.
  [[nodiscard]] ModelSource with_adapter(const std::string& spec) const;
  /// From now on `config` and `weights` have these adapters apart from the base. They start fresh
  /// unless one is attached, which must be of the same form.
  void train_adapter(const LoraConfig& lora);

  /// Sets how generation and evaluation keep the blocks' matrices.
  void set_quantization(Quantization format) { quantization_ = format; }
  /// Unless it has been set, it is that of the base that an attached adapter was trained on.
  [[nodiscard]] Quantization quantization() const;

  /// Whether an attached adapter is only matrices A and B in the blocks, and token rows.
  [[nodiscard]] bool adapter_leaves_base() const {
    return adapter_ && adapter_->leaves_base() && config_ == base_config_;
  }
  /// The same weights, but one is rejected if the attached adapter was trained on other values.
  [[nodiscard]] WeightSource checked_as_base(WeightSource weights) const;

  /// The settings of the attached adapter, if there is one.
  [[nodiscard]] LoraConfig attached_lora() const {
    return adapter_ ? adapter_->config().lora : LoraConfig();
  }
  /// For the checkpoints of an adapter. Its checksums fill as `weights` are read.
  [[nodiscard]] AdapterBase adapter_base(uint64_t seed) const;

  /// The folder of the attached adapter, or else the model's own folder or file.
  [[nodiscard]] const Path& own_folder() const { return adapter_ ? adapter_->folder() : path_; }
  [[nodiscard]] bool has_adapter() const { return adapter_ != nullptr; }

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool is_fresh() const { return path_.empty() && !adapter_; }
  [[nodiscard]] bool is_k_preset() const;
  /// The seed matters only for a fresh model. A tensor that is not finite is rejected when it is
  /// read. An attached adapter is merged, unless it is to be trained.
  [[nodiscard]] WeightSource weights(uint64_t seed) const;
  /// As `weights`, with any adapter apart.
  [[nodiscard]] WeightSource unmerged_weights(uint64_t seed) const;
  /// The tokenizer that was saved with the model, if any.
  [[nodiscard]] std::optional<Tokenizer> tokenizer() const;
  /// The tokenizer, with the sampling values of this model's generation_config.json in the place of
  /// its own. Generation reads them there, and they are saved with it. An adapter's come before its
  /// base's.
  [[nodiscard]] Tokenizer with_own_sampling(const Tokenizer& tokenizer) const;

 private:
  ModelSource() = default;

  /// An adapter that `open` has found.
  struct FoundAdapter {
    Path folder;
    std::string base;
  };

  /// Opens a whole model. If the spec names an adapter it returns that instead, unless that adapter
  /// is the one in `own_adapter`, whose folder then holds its base too.
  [[nodiscard]] std::optional<FoundAdapter> open(const std::string& spec,
                                                 const Path& own_adapter = {});
  [[nodiscard]] std::optional<FoundAdapter> open_on_hub(const HubRepo& hub,
                                                        const Path& own_adapter);
  void open_folder(const Path& folder);
  void open_base(const FoundAdapter& adapter, const std::string& given);
  /// As they are stored or drawn, with no adapter and no added tokens.
  [[nodiscard]] WeightSource base_weights(uint64_t seed) const;
  void open_file();
  [[nodiscard]] WeightSource downloaded(const HubRepo& hub) const;

  std::string spec_;
  Config config_;
  WeightSource
      stored_;  ///< It reads nothing for a fresh model, nor for one that is yet to be fetched.
  Path path_;
  std::optional<HubRepo> hub_;
  std::shared_ptr<const StoredAdapter> adapter_;
  Config base_config_;  ///< Under an attached adapter.
  AdapterBase base_;
  std::optional<Quantization> quantization_;
  TextFiles text_files_, adapter_text_files_;
  std::string copy_name_;  ///< Set if the folder belongs to a run. See `AdapterBase`.
};

/// The same weights, but one that is not finite is rejected under the name `source`.
[[nodiscard]] WeightSource checked_finite(WeightSource weights, const std::string& source);

}  // namespace kiln
