#include <fmt/core.h>

#include "api/device_access.h"
#include "foreign_kernel.h"
#include "kiln/graphed_layer.h"
#include "lab/block_layer.h"
#include "lab/verify.h"
#include "ops/attention.h"
#include "ops/convert.h"
#include "support.h"

namespace kiln::test {
namespace {

using Floats = std::vector<float>;

Floats read(const Device& device, const Tensor& tensor) {
  const Tensor host = DeviceAccess::backend(device).download(tensor);
  return {host.as<float>(), host.as<float>() + host.size()};
}

Tensor zeros(Device& device, const Shape& shape) {
  Tensor tensor = device.allocate(shape, DType::kF32);
  device.zero(tensor);
  return tensor;
}

Tensor random(Device& device, const Shape& shape, uint64_t seed, DType dtype = DType::kF32) {
  const Tensor host = host_tensor(shape);
  fill_normal(host.as<float>(), host.size(), 1, Random(seed, Purpose::kLab));
  Tensor tensor = device.allocate(shape, dtype);
  DeviceAccess::backend(device).upload(host, tensor);
  return tensor;
}

Device gpu() { return DeviceAccess::wrap(compute_for(kGpuBf16).backend); }

using NodeLauncher = GpuTest;

TEST_F(NodeLauncher, TellsApartIdenticalLaunchesWithAFunctorArgument) {
  Device device = gpu();
  const Tensor y = zeros(device, {1});
  int first = 7;
  int second = 7;
  foreign::append_digit(device, y, &first);
  EXPECT_EQ(read(device, y), Floats{7}) << "outside a recording it is a plain launch";
  const Graph graph = device.record([&] {
    foreign::append_digit(device, y, &first);
    foreign::append_digit(device, y, &second);
  });
  // Both replays are queued before either has run.
  first = 1, second = 2;
  graph.replay();
  first = 3, second = 4;
  graph.replay();
  EXPECT_EQ(read(device, y), Floats{71234});
}

TEST_F(NodeLauncher, WorksBesideCudnnAndCublasltNodes) {
  struct Seen final : Observer {
    void observe(const Op& /*op*/, std::string_view variant,
                 const std::function<void()>& run) override {
      variants.emplace_back(variant);
      run();
    }
    std::vector<std::string> variants;
  } seen;
  Device device = gpu();
  Executor executor(DeviceAccess::backend(device), DeviceAccess::memory(device),
                    {.kernels = {{"attention", {"cudnn"}}}, .observer = &seen});
  Ops op(executor, {});
  const Tensor x = random(device, {2, 64, 128}, 1, DType::kBF16);
  const Tensor weight = random(device, {3 * 128, 128}, 2, DType::kBF16);
  const Tensor attended = zeros(device, x.shape());
  const Tensor y = zeros(device, x.shape());
  uint64_t seed = 0;
  uint64_t draws = 0;
  const auto work = [&] {
    MatmulInput input = x;
    const Tensor qkv = linear(op, input, {.matrix = {{weight}}});
    const Tensor heads = op.like(x);
    executor.run(Attention{.qkv = qkv, .y = heads, .shape = {2, 2, 64}});
    executor.run(Convert{heads, attended});
    device.zero(y);
    foreign::add_noise(device, attended, y, seed, &draws);
  };
  std::vector<Floats> eager;
  for (int call = 0; call < 3; ++call) {
    work();
    eager.push_back(read(device, y));
  }
  EXPECT_NE(eager[0], eager[1]);
  EXPECT_THAT(seen.variants, testing::Contains("cublaslt"));
  if (KILN_HAS_CUDNN) {
    EXPECT_THAT(seen.variants, testing::Contains("cudnn"));
  }
  draws = 0;
  const Graph graph = device.record(work);
  for (const Floats& expected : eager) {
    graph.replay();
    EXPECT_EQ(read(device, y), expected);
  }
}

/// y = x · noise. Its backward pass draws the same noise again, and adds to `gradient`.
struct NoisyLayer {
  struct Saved {
    uint64_t seed = 0;
    Tensor x;
  };

  Tensors forward(Device& device, const Tensors& inputs, Saved& saved) {
    ++host_calls;
    if (blocks_forward) foreign::wait_for_stream(device);
    saved.x = inputs[0];
    const Tensor y = zeros(device, inputs[0].shape());
    foreign::add_noise(device, inputs[0], y, saved.seed, &draws);
    return {y};
  }

  Tensors backward(Device& device, const Tensors& grads, Saved& saved) const {
    if (blocks_backward) device.synchronize();
    const Tensor dx = zeros(device, grads[0].shape());
    foreign::add_noise(device, grads[0], dx, saved.seed, nullptr);
    foreign::add_noise(device, saved.x, gradient.slice(0, dx.size()), saved.seed, nullptr);
    return {dx};
  }

  Tensor gradient;
  uint64_t draws = 0;
  int host_calls = 0;
  bool blocks_forward = false;
  bool blocks_backward = false;
};

/// In each round, makes a forward call of each size and only then their backward calls. Results are
/// read at the very end, so a later call must not have overwritten them.
template <Layer L>
std::vector<Floats> exercise(Device& device, L& layer, const std::vector<int64_t>& sizes,
                             int rounds) {
  Tensors results;
  for (int round = 0; round < rounds; ++round) {
    std::vector<typename L::Saved> saved(sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      results.push_back(
          layer.forward(device, {random(device, {sizes[i]}, results.size())}, saved[i])[0]);
    }
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      results.push_back(
          layer.backward(device, {random(device, {sizes[i]}, results.size())}, saved[i])[0]);
    }
  }
  std::vector<Floats> values;
  for (const Tensor& result : results) values.push_back(read(device, result));
  return values;
}

GraphedLayer::Counts expect_same_as_eager(Device device, const std::vector<int64_t>& sizes,
                                          int rounds, const GraphedLayerOptions& options = {}) {
  NoisyLayer eager{zeros(device, {100})};
  NoisyLayer wrapped{zeros(device, {100})};
  GraphedLayer graphed(wrapped, options);
  EXPECT_EQ(exercise(device, graphed, sizes, rounds), exercise(device, eager, sizes, rounds));
  EXPECT_EQ(read(device, wrapped.gradient), read(device, eager.gradient));
  EXPECT_EQ(wrapped.host_calls, graphed.counts().eager + graphed.counts().recorded);
  return graphed.counts();
}

TEST(GraphedLayerOnCpu, CallsThrough) {
  const auto counts = expect_same_as_eager(Device::cpu(), {10, 10}, 4);
  EXPECT_EQ(counts.eager, 8);
  EXPECT_EQ(counts.recorded, 0);
}

TEST(GraphedLayerOnCpu, BackwardNeedsAForwardCall) {
  Device device = Device::cpu();
  NoisyLayer layer;
  GraphedLayer graphed(layer, {.name = "noise"});
  GraphedLayer::Saved saved;
  expect_rejected([&] { graphed.backward(device, {}, saved); }, {"'noise'", "forward call"});
}

using Graphed = GpuTest;

TEST_F(Graphed, WarmsUpThenReplays) {
  const auto counts = expect_same_as_eager(gpu(), {100}, 8);
  EXPECT_EQ(counts.eager, 2);
  EXPECT_EQ(counts.recorded, 1);
  EXPECT_EQ(counts.replayed, 6);
}

TEST_F(Graphed, KeepsOutstandingCallsAndShapesApart) {
  EXPECT_EQ(expect_same_as_eager(gpu(), {100, 100, 100, 37}, 6).recorded, 4);
}

TEST_F(Graphed, RunsEagerlyWhenAllRecordingsAreOutstanding) {
  const auto counts =
      expect_same_as_eager(gpu(), {50, 50, 50}, 4, {.warmup_calls = 0, .max_recordings = 2});
  EXPECT_EQ(counts.eager, 4);
  EXPECT_EQ(counts.cached, 2);
}

TEST_F(Graphed, DropsTheLeastRecentlyUsedShape) {
  Device device = gpu();
  NoisyLayer layer{zeros(device, {100})};
  GraphedLayer graphed(layer, {.warmup_calls = 0, .max_recordings = 2});
  for (const int64_t size : {1, 2, 1, 3, 1}) exercise(device, graphed, {size}, 1);
  EXPECT_EQ(graphed.counts().recorded, 3);
  exercise(device, graphed, {2}, 1);
  EXPECT_EQ(graphed.counts().recorded, 4);
  EXPECT_EQ(graphed.counts().cached, 2);
}

TEST_F(Graphed, WhatCannotBeRecordedNamesTheLayerAndLeavesTheStreamUsable) {
  Device device = gpu();
  for (const bool forward : {true, false}) {
    NoisyLayer layer{zeros(device, {100})};
    (forward ? layer.blocks_forward : layer.blocks_backward) = true;
    GraphedLayer graphed(layer, {.name = "waits"});
    const std::string expected =
        fmt::format("{} pass of 'waits'", forward ? "forward" : "backward");
    EXPECT_THAT([&] { exercise(device, graphed, {10}, 3); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(expected)));
    EXPECT_EQ(expect_same_as_eager(device, {10}, 4).replayed, 2);
  }
}

TEST_F(Graphed, WrapsAGpt2Block) {
  Device device = gpu();
  const auto run = [&]<Layer L>(L& layer) {
    std::vector<Floats> results;
    for (uint64_t call = 0; call < 5; ++call) {
      const Tensors inputs{random(device, {2, 64, 128}, call, DType::kBF16),
                           random(device, {2, 64, 128}, call + 9, DType::kBF16)};
      typename L::Saved saved;
      results.push_back(read(device, layer.forward(device, inputs, saved)[1]));
      results.push_back(read(device, layer.backward(device, inputs, saved)[0]));
    }
    return results;
  };
  lab::BlockLayer eager(device, kSmall, DType::kBF16);
  lab::BlockLayer wrapped(device, kSmall, DType::kBF16);
  GraphedLayer graphed(wrapped, {});
  EXPECT_EQ(run(graphed), run(eager));
  EXPECT_EQ(read(device, wrapped.grads()), read(device, eager.grads()));
  EXPECT_EQ(graphed.counts().replayed, 3);
}

}  // namespace
}  // namespace kiln::test
