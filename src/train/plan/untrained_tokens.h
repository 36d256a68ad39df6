#pragma once

// A base model may have a chat template whose tokens it has never seen. With their rows frozen,
// LoRA could not teach it to write them, and so not to stop.

#include "train/task/dataset.h"

namespace kiln {

/// Has a new LoRA run on a trained model also train the rows of each token that the model has yet
/// to learn. If there are too many for that, it sets --train-embeddings. All ranks must call it.
void train_untrained_tokens(ModelSource& model, LoraSettings& settings, const Dataset& data,
                            const distributed::ProcessGroup& group);

}  // namespace kiln
