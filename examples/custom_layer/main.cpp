// Wraps a layer that has a random kernel, and checks that each call draws new numbers.

#include <kiln/graphed_layer.h>

#include <iostream>
#include <set>

#include "noise_kernel.h"

namespace {

/// It knows nothing of graphs.
class RandomSigns {
 public:
  struct Saved {
    std::uint64_t seed = 0;
  };

  kiln::Tensors forward(kiln::Device& device, const kiln::Tensors& inputs, Saved& saved) {
    const kiln::Tensor y = device.allocate(inputs[0].shape(), kiln::DType::kF32);
    flip_signs(device, inputs[0], y, [this, &saved] { return saved.seed = calls_++; });
    return {y};
  }

  static kiln::Tensors backward(kiln::Device& device, const kiln::Tensors& grads, Saved& saved) {
    const kiln::Tensor dx = device.allocate(grads[0].shape(), kiln::DType::kF32);
    flip_signs(device, grads[0], dx, [&saved] { return saved.seed; });
    return {dx};
  }

 private:
  std::uint64_t calls_ = 0;
};

kiln::Tensor view_of(std::vector<float>& values) {
  return {values.data(), {std::ssize(values)}, kiln::DType::kF32};
}

bool run() {
  constexpr std::size_t kCalls = 8;
  kiln::Device device = kiln::Device::has_cuda() ? kiln::Device::cuda() : kiln::Device::cpu();
  std::vector<float> ones(1000, 1);
  const kiln::Tensor x = device.allocate({std::ssize(ones)}, kiln::DType::kF32);
  device.copy(view_of(ones), x);

  RandomSigns layer;
  kiln::GraphedLayer graphed(layer, {.name = "random signs"});
  std::set<std::vector<float>> outputs;
  std::size_t undone = 0;
  for (std::size_t call = 0; call < kCalls; ++call) {
    kiln::GraphedLayer::Saved saved;
    const kiln::Tensors y = graphed.forward(device, {x}, saved);
    const kiln::Tensors dx = graphed.backward(device, y, saved);  // The same flips undo each other.
    std::vector<float> flipped(ones.size());
    std::vector<float> restored(ones.size());
    device.copy(y[0], view_of(flipped));
    device.copy(dx[0], view_of(restored));
    device.synchronize();
    outputs.insert(flipped);
    undone += restored == ones ? 1 : 0;
  }
  std::cout << "On " << device.name() << ": " << kCalls << " calls, " << graphed.counts().replayed
            << " replayed, " << outputs.size() << " distinct outputs, " << undone
            << " undone by their backward pass\n";
  return outputs.size() == kCalls && undone == kCalls;
}

}  // namespace

int main() {
  try {
    return run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
