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

WholePass run_whole_pass(const Compute& compute, const WeightSource& host, const Batch& rows,
                         const TrainableFilter& trains) {
  Backend& backend = *compute.backend;
  const auto pass = [&](Executor& executor) {
    const Weights weights = load_weights(executor, host, compute.dtype, {.trains = trains});
    const Batch batch = upload_batch(executor, rows, host.config);
    const Tensor losses = executor.allocate(batch.tokens.shape(), DType::kF32);
    compute_gradients(executor, weights, batch, losses);
    return std::tuple(logits_of(executor, weights, hidden_states(executor, weights, batch)), losses,
                      weights);
  };
  Workspace workspace(compute, plan_bytes(compute, pass));
  const auto [logits, losses, weights] = pass(workspace.executor());
  return {first_columns(backend.download(logits), host.config.vocab), backend.download(losses),
          download_gradients(backend, weights)};
}

HostWeights download_gradients(Backend& backend, const Weights& weights) {
  return WeightSource{weights.config(), [&](const Parameter& parameter) {
                        const Tensor grad =
                            weights[weights.table.parameters.at(parameter.index)].grad;
                        return grad ? backend.download(grad) : host_tensor(parameter.shape);
                      }};
}

}  // namespace kiln::lab
