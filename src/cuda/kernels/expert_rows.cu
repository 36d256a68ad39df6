#include "cuda/kernels/warp_rows.cuh"
#include "ops/expert_rows.h"

namespace kiln::cuda {
namespace {

constexpr int kInFlight = 4;

template <class T, int W>
__global__ void __launch_bounds__(kWarpRowThreads)
    gather_kernel(T* y, const T* x, const int32_t* sources, int64_t rows, int cols, int picks) {
  await_previous_kernel();
  const int64_t row = warp_row();
  if (row >= rows) return;
  const int source = sources[row];
  const T* from = x + int64_t{max(source, 0) / picks} * cols;
  for (int first = lane_index() * W; first < cols; first += kInFlight * kWarp * W) {
    Pack<T, W> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int col = first + i * kWarp * W;
      packs[i] =
          source != kIdleRow && col < cols ? Pack<T, W>::load(from + col) : Pack<T, W>::of({});
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int col = first + i * kWarp * W; col < cols) packs[i].store(y + row * cols + col);
    }
  }
}

bool gather_rows(Launch& launch, const GatherRows& op) {
  dispatch_width(op.y.dtype(), rows_are_packed(op.y, op.x), [&]<class T, int W>(T, Constant<W>) {
    launch(gather_kernel<T, W>, warp_for_each(op.y.rows()), op.y.as<T>(), op.x.as<T>(),
           op.sources.as<int32_t>(), op.y.rows(), static_cast<int>(op.y.cols()),
           static_cast<int>(op.picks));
  });
  return true;
}

template <class T>
struct BiasView {
  const T* bias;
  const int32_t* picks;
  const float* gates;
};

/// A thread for each pack of y.
template <class T, int W>
__global__ void __launch_bounds__(kWarpRowThreads)
    combine_kernel(T* y, const T* x, const T* addend, const int32_t* places, int64_t size, int cols,
                   int picks, BiasView<T> gated) {
  await_previous_kernel();
  const int64_t at = thread_index() * W;
  if (at >= size) return;
  const int64_t token = at / cols;
  const T* column = x + (at - token * cols);
  Floats<W> sum = addend != nullptr ? Pack<T, W>::load(addend + at).floats() : Floats<W>{};
  for (int first = 0; first < picks; first += kInFlight) {
    Pack<T, W> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      packs[i] = first + i < picks
                     ? Pack<T, W>::load(column + int64_t{places[token * picks + first + i]} * cols)
                     : Pack<T, W>::of({});
#pragma unroll
    for (const Pack<T, W>& pack : packs) sum += pack.floats();
  }
  for (int64_t pick = token * picks; gated.bias != nullptr && pick < (token + 1) * picks; ++pick) {
    const auto bias =
        Pack<T, W>::load(gated.bias + int64_t{gated.picks[pick]} * cols + (at - token * cols));
#pragma unroll
    for (int i = 0; i < W; ++i) sum[i] += gated.gates[pick] * bias[i];
  }
  Pack<T, W>::of(sum).store(y + at);
}

bool combine_rows(Launch& launch, const CombineRows& op) {
  dispatch_width(
      op.y.dtype(), rows_are_packed(op.y, op.x, op.addend, op.gated.bias),
      [&]<class T, int W>(T, Constant<W>) {
        launch(combine_kernel<T, W>,
               {ceil_div(op.y.size() / W, kWarpRowThreads), kWarpRowThreads, 0, Start::kEarly},
               op.y.as<T>(), op.x.as<T>(), op.addend.as<T>(), op.places.as<int32_t>(), op.y.size(),
               static_cast<int>(op.y.cols()), static_cast<int>(op.places.cols()),
               BiasView<T>{op.gated.bias.as<T>(), op.gated.picks.as<int32_t>(),
                           op.gated.gates.as<float>()});
      });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("packed", gather_rows, {"picks"}),
                  variant("packed", combine_rows, {"addend", "bias", "picks", "gates"})});
});

}  // namespace
}  // namespace kiln::cuda
