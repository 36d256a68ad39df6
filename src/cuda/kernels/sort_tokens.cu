#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/runtime/launch.cuh"
#include "ops/embedding.h"

namespace kiln::cuda {
namespace {

__global__ void count_up_kernel(int32_t* places, int count) {
  const int64_t i = thread_index();
  if (i < count) places[i] = static_cast<int32_t>(i);
}

bool sort_radix(Launch& launch, const SortTokens& op) {
  constexpr int kThreads = 256;
  const auto count = static_cast<int>(op.tokens.size());
  auto* places = launch.scratch<int32_t>(count);
  auto* sorted = op.sorted.as<int32_t>();
  const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(op.vocab)));
  std::size_t bytes = 0;
  const auto sort = [&](void* workspace) {  // With no workspace, it only says how much it needs.
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, op.tokens.as<uint32_t>(),
                                          op.sorted.as<uint32_t>(), places, sorted + count, count,
                                          0, bits, launch.stream()),
          "sorting tokens");
  };
  sort(nullptr);
  void* workspace = launch.scratch<uint8_t>(static_cast<int64_t>(bytes) + 1);
  launch(count_up_kernel, {ceil_div(count, kThreads), kThreads}, places, count);
  if (!launch.dry()) sort(workspace);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("radix", sort_radix, {"vocab"})});
});

}  // namespace
}  // namespace kiln::cuda
