#include "infer/loaded_model.h"

namespace kiln {

InferenceWeights::InferenceWeights(const Compute& compute, const ModelSource& model,
                                   const std::vector<ModelSource>& adapters)
    : source_(model.unmerged_weights(0)), dtype_(compute.dtype) {
  options_.frozen_in_bf16 = compute.matrices == MatrixStorage::kBf16 ||
                            (compute.matrices == MatrixStorage::kAsStored && source_.is_bf16);
  for (const ModelSource& adapter : adapters) {
    source_ = adapter.checked_as_base(source_);
    options_.bank.push_back(adapter.unmerged_weights(0));
  }
  const Quantization format = model.quantization();
  // An adapter is merged only in fp32. A merged weight in fewer bits would lose much of a small
  // update.
  if (source_.config.lora && storage() == DType::kF32 && format == Quantization::kNone)
    source_ = merged(source_);
  if (source_.config.lora && (options_.frozen_in_bf16 || format != Quantization::kNone)) {
    options_.trains = all_trainable;
    options_.has_grads = false;
  }
  source_.config.lora.quantization = format;
  // The head is much of what the CPU's small models read. NF4 keeps the head that QLoRA trains
  // with.
  options_.int8_head = !compute.backend->info().is_gpu && format != Quantization::kNone &&
                       format != Quantization::kNf4 && config().channels % kQuantizationBlock == 0;
}

}  // namespace kiln
