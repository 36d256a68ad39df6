#pragma once

#include "formats/model_source.h"
#include "ops/plan.h"

namespace kiln {

/// Plans the memory for the model's weights and for `work(ops, weights)` by a dry run of it, and
/// then runs it in earnest.
template <class Work>
auto with_loaded_model(const Compute& compute, const ModelSource& model, const Work& work) {
  Workspace workspace(
      compute, plan_bytes(compute, [&](Ops& op) {
        std::ignore =
            work(op, upload_weights(op, Weights::layout_of(model.config()), compute.dtype));
      }));
  const Weights weights = upload_weights(workspace.ops(), model.weights(0), compute.dtype);
  return work(workspace.ops(), weights);
}

}  // namespace kiln
