#include "lab/block_layer.h"

#include <chrono>

#include "api/device_access.h"
#include "core/host_tensor.h"

namespace kiln::lab {
namespace {

const Pass kPass{.training = true, .accumulate = true};

template <Layer L>
double milliseconds_per_call(Device& device, L& layer, const Tensors& inputs, int64_t calls) {
  const auto run = [&](int64_t count) {
    for (int64_t call = 0; call < count; ++call) {
      typename L::Saved saved;
      const Tensors outputs = layer.forward(device, inputs, saved);
      layer.backward(device, Tensors(outputs.size(), inputs[0]), saved);
    }
    device.synchronize();
  };
  run(GraphedLayerOptions().warmup_calls + 2);
  const auto start = std::chrono::steady_clock::now();
  run(calls);
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(calls);
}

}  // namespace

BlockLayer::BlockLayer(Device& device, const Config& config, DType dtype)
    : executor_(DeviceAccess::backend(device), DeviceAccess::memory(device)),
      weights_(load_weights(executor_, fresh_weights(config, 0), dtype,
                            {.trains = all_trainable, .grad_dtype = DType::kF32})) {}

Tensors BlockLayer::forward(Device& /*device*/, const Tensors& inputs, Saved& saved) {
  Ops op(executor_, kPass);
  SharedTensors none;
  const Residual r = block_forward(op, weights_.blocks[0], {}, {}, none,
                                   {inputs.at(0), inputs.at(1)}, saved.block);
  return r.branch ? Tensors{r.skip, r.branch.plain} : Tensors{r.skip};
}

Tensors BlockLayer::backward(Device& /*device*/, const Tensors& output_grads, Saved& saved) {
  Ops op(executor_, kPass);
  const Block& block = weights_.blocks[0];
  const Linear* last = last_branch_of(block).linear;
  const MatmulInput dbranch =
      last != nullptr ? output_grad(op, output_grads.at(1), *last) : MatmulInput();
  SharedTensors none;
  const Residual d =
      block_backward(op, block, {}, none, {output_grads.at(0), dbranch}, saved.block, {});
  executor_.join();
  return {d.skip, d.branch.plain};
}

BlockTiming time_block(const Compute& compute, Config config, int64_t batch, int64_t seq,
                       int64_t calls) {
  // Only the first block's weights are needed, and it takes nothing from the rest of the model.
  config.lone_layer = 0;
  config.vocab = 1;
  config.layer_input_size = 0;
  Device device = DeviceAccess::wrap(compute.backend);
  BlockLayer block(device, config, compute.dtype);
  const Tensor host = host_tensor({batch, seq, config.channels});
  fill_normal(host.as<float>(), host.size(), 1, Random(0, Purpose::kLab));
  const Tensor x = device.allocate(host.shape(), compute.dtype);
  compute.backend->upload(host, x);
  GraphedLayer graphed(block, {.name = "block"});
  return {milliseconds_per_call(device, block, {x, x}, calls),
          milliseconds_per_call(device, graphed, {x, x}, calls)};
}

}  // namespace kiln::lab
