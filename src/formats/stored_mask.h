#pragma once

// A model that has only seen one document at a time scores far worse on rows that join several. So
// its config.json says whether it was trained with the document mask.

#include "model/weight_source.h"
#include "system/file.h"

namespace kiln {

[[nodiscard]] bool has_document_mask(const WeightSource& weights);
[[nodiscard]] WeightSource with_document_mask(WeightSource weights, bool is_on);

/// Follows the --document-mask of the run that wrote `folder`, if that is a checkpoint or a run's
/// best model. An adapter has no config.json of its own, and an older one lacks the field.
[[nodiscard]] WeightSource with_mask_of_run(WeightSource weights, const Path& folder);

}  // namespace kiln
