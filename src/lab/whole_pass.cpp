#include "lab/whole_pass.h"

#include <algorithm>

#include "core/host_tensor.h"
#include "model/transformer.h"

namespace kiln::lab {
namespace {

Tensor first_columns(const Tensor& matrix, int64_t cols) {
  Tensor result = host_tensor({matrix.rows(), cols});
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    std::copy_n(matrix.as<float>() + row * matrix.cols(), cols, result.as<float>() + row * cols);
  }
  return result;
}

}  // namespace

WholePass run_whole_pass(const Compute& compute, const Weights& host, const Tensor& tokens,
                         const Tensor& targets) {
  Backend& backend = *compute.backend;
  const auto pass = [&](Ops& op) {
    const Weights weights = upload_weights(op, host, compute.dtype);
    const Weights grads = allocate_flat(op, host.config, compute.dtype);
    const Batch batch = allocate_batch(op, tokens.rows(), tokens.cols());
    if (!op.options().dry) {
      backend.upload(tokens, batch.tokens);
      backend.upload(targets, batch.targets);
      backend.fill_bytes(grads.flat, 0);
    }
    compute_gradients(op, weights, grads, batch, {{}, 1 / static_cast<float>(tokens.size())});
    return WholePass{logits_of(op, weights, hidden_states(op, weights, batch.tokens)), batch.losses,
                     grads};
  };
  Workspace workspace(compute, plan_bytes(compute, pass));
  const WholePass on_device = pass(workspace.ops());
  return {first_columns(backend.download(on_device.logits), host.config.vocab),
          backend.download(on_device.losses),
          {host.config, backend.download(on_device.grads.flat)}};
}

}  // namespace kiln::lab
