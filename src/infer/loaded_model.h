#pragma once

#include "formats/model_source.h"
#include "model/weights.h"
#include "ops/plan.h"

namespace kiln {

/// A model's weights in the form that suits inference on one device.
class InferenceWeights {
 public:
  /// `adapters` each have `model` as their base, and become its bank.
  InferenceWeights(const Compute& compute, const ModelSource& model,
                   const std::vector<ModelSource>& adapters = {});

  [[nodiscard]] const Config& config() const { return source_.config; }
  /// That of the matrices. On the CPU it may be narrower than the working precision.
  [[nodiscard]] DType storage() const { return options_.frozen_in_bf16 ? DType::kBF16 : dtype_; }
  [[nodiscard]] Quantization head_format() const {
    return options_.int8_head ? Quantization::kInt8 : Quantization::kNone;
  }
  /// Of one weight in this format, with its share of a scale.
  [[nodiscard]] double bytes_of(Quantization format) const {
    const int64_t of_block = format == Quantization::kNone
                                 ? kQuantizationBlock * size_of(storage())
                                 : code_bytes(kQuantizationBlock, format) + size_of(dtype_);
    return static_cast<double>(of_block) / kQuantizationBlock;
  }
  /// A dry run only takes the memory.
  [[nodiscard]] Weights load(const Executor& executor) const {
    return load_weights(executor, source_, dtype_, options_);
  }

 private:
  WeightSource source_;
  DType dtype_;
  LoadOptions options_;
};

/// Plans the memory for the model's weights and for `work(executor, weights)` by a dry run of it,
/// and then runs it in earnest.
template <class Work>
auto with_loaded_model(const Compute& compute, const ModelSource& model, const Work& work) {
  const InferenceWeights weights(compute, model);
  const auto load_and_work = [&](Executor& executor) {
    return work(executor, weights.load(executor));
  };
  Workspace workspace(compute, plan_bytes(compute, [&](Executor& executor) {
                        std::ignore = load_and_work(executor);
                      }));
  return load_and_work(workspace.executor());
}

}  // namespace kiln
