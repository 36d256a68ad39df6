#include "infer/loaded_model.h"

namespace kiln {

InferenceWeights::InferenceWeights(const Compute& compute, const ModelSource& model)
    : source_(model.unmerged_weights(0)), dtype_(compute.dtype) {
  options_.frozen_in_bf16 = compute.matrices == MatrixStorage::kBf16 ||
                            (compute.matrices == MatrixStorage::kAsStored && source_.is_bf16);
  // An adapter is merged only in fp32. In bf16, a merged weight would lose much of a small update.
  if (!source_.config.lora) return;
  if (storage() == DType::kF32) source_ = merged(source_);
  if (options_.frozen_in_bf16) options_.trains = all_trainable;
}

}  // namespace kiln
