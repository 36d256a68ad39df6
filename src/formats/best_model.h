#pragma once

// A run keeps a copy of its model from the step with the lowest validation loss, unless that is its
// last step, whose checkpoint serves.

#include "formats/checkpoint.h"

namespace kiln {

inline constexpr std::string_view kBestPrefix = "best_";
inline constexpr const char* kBestName = "best.json";

struct BestModel {
  Path folder;
  int64_t step = 0;
  double val_loss = 0;       ///< Or the validation reward with a minus, in a run that has one.
  std::string validation{};  ///< Identifies the data, since losses on other data do not compare.
};

[[nodiscard]] Path best_model_path(const Path& run, int64_t step);

/// Whether kiln wrote this folder as the best model of this step. The user may have named a folder,
/// or a copy of a best model, best_20241231.
[[nodiscard]] bool is_own_best_model(int64_t step, const Path& folder);

/// Writes the model to `best.folder`, and then removes the run's other best models.
void write_best_model(const BestModel& best, const WeightSource& weights, const AdapterBase& base,
                      const Tokenizer& tokenizer);
void remove_best_models(const Path& run, const Path& except = {});

/// The one that the run keeps, if it keeps one. It warns of one that it cannot read.
[[nodiscard]] std::optional<BestModel> stored_best_model(const Path& run);
/// Of that one and the checkpoints after it, the one with the lowest validation loss, if any was
/// validated.
[[nodiscard]] std::optional<BestModel> find_best_model(const Path& run);

}  // namespace kiln
