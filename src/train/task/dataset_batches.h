#pragma once

#include "train/task/batch_source.h"
#include "train/task/dataset.h"

namespace kiln {

/// Returns the source for the data's text or examples. It refers to `data`.
[[nodiscard]] std::unique_ptr<BatchSource> batches_of(const Dataset& data, const BatchShare& share);

}  // namespace kiln
