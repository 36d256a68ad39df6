#pragma once

#include "formats/model_source.h"
#include "settings/setting.h"

namespace kiln {

/// What a user can ask of LoRA. Those that are left empty follow an adapter that training goes on
/// from, or else get their defaults.
struct LoraSettings {
  std::optional<int64_t> rank;  ///< Without it, the model trains in full.
  std::optional<double> alpha, dropout;
  std::vector<std::string> targets;
  bool rslora = false;
  bool train_embeddings = false;
  Quantization quantize = Quantization::kNone;

  /// Gives the model its adapters, if there is a rank.
  void apply_to(ModelSource& model) const;
};

[[nodiscard]] SettingsTable table_of(LoraSettings& settings);

/// Rejects LoRA's other settings if there is no rank.
void validate(const LoraSettings& settings);

}  // namespace kiln
