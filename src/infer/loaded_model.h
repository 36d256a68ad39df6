#pragma once

#include "formats/model_source.h"
#include "model/weights.h"
#include "ops/plan.h"

namespace kiln {

/// An adapter is merged only in fp32. In bf16, a merged weight would lose much of a small update.
[[nodiscard]] inline WeightSource weights_for_inference(const Compute& compute,
                                                        const ModelSource& model) {
  return compute.dtype == DType::kF32 ? model.weights(0) : model.unmerged_weights(0);
}

/// Plans the memory for the model's weights and for `work(executor, weights)` by a dry run of it,
/// and then runs it in earnest.
template <class Work>
auto with_loaded_model(const Compute& compute, const ModelSource& model, const Work& work) {
  const WeightSource source = weights_for_inference(compute, model);
  const auto load_and_work = [&](Executor& executor) {
    return work(executor, load_weights(executor, source, compute.dtype));
  };
  Workspace workspace(compute, plan_bytes(compute, [&](Executor& executor) {
                        std::ignore = load_and_work(executor);
                      }));
  return load_and_work(workspace.executor());
}

}  // namespace kiln
