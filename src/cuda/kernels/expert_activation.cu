#include "cuda/kernels/glu.cuh"
#include "cuda/kernels/warp_rows.cuh"
#include "ops/expert_rows.h"

namespace kiln::cuda {
namespace {

template <class T>
struct Hidden {
  explicit Hidden(const ExpertHidden& h)
      : pre(h.pre.as<T>()),
        bias(h.bias.as<T>()),
        picks(h.picks.as<int32_t>()),
        sources(h.sources.as<int32_t>()),
        gates(h.gates.as<float>()),
        glu(h.glu),
        rows(h.pre.rows()),
        width(static_cast<int>(h.pre.cols() / 2)) {}

  /// Calls body(i, its GluPoint) for W columns of the row of the pick `source`, from `col` on.
  template <int W, class Body>
  __device__ void for_each_point(int64_t row, int source, int col, const Body& body) const {
    const T* from = pre + 2 * row * width + col;
    Floats<W> gate = Pack<T, W>::load(from).floats();
    Floats<W> up = Pack<T, W>::load(from + width).floats();
    if (bias != nullptr) {
      from = bias + 2 * int64_t{picks[source]} * width + col;
      gate += Pack<T, W>::load(from).floats();
      up += Pack<T, W>::load(from + width).floats();
    }
    // Each kind gets a loop of its own, with no branch in it.
    const auto with = [&](const Glu& kind) {
#pragma unroll
      for (int i = 0; i < W; ++i) body(i, GluPoint<T>(kind, gate[i], up[i]));
    };
    if (glu.gelu) {
      with({true});
    } else {
      glu.limit == 0 ? with({}) : with({false, glu.limit});
    }
  }

  const T *pre, *bias;
  const int32_t *picks, *sources;
  const float* gates;
  Glu glu;
  int64_t rows;
  int width;
};

template <class T, int W>
__global__ void __launch_bounds__(kWarpRowThreads) forward_kernel(Hidden<T> h, T* y) {
  await_previous_kernel();
  const int64_t row = warp_row();
  if (row >= h.rows) return;
  const int source = h.sources[row];
  const float gate = source != kIdleRow ? h.gates[source] : 0;
  for (int col = lane_index() * W; col < h.width; col += kWarp * W) {
    Floats<W> result{};
    if (source != kIdleRow)
      h.template for_each_point<W>(
          row, source, col, [&](int i, const GluPoint<T>& point) { result[i] = gate * point.y; });
    Pack<T, W>::of(result).store(y + row * h.width + col);
  }
}

template <class T, int W>
__global__ void __launch_bounds__(kWarpRowThreads)
    backward_kernel(Hidden<T> h, const T* dy, T* dpre, float* dgates, T* y) {
  await_previous_kernel();
  const int64_t row = warp_row();
  if (row >= h.rows) return;
  const int source = h.sources[row];
  const float gate = source != kIdleRow ? h.gates[source] : 0;
  float sum = 0;
  for (int col = lane_index() * W; col < h.width; col += kWarp * W) {
    Floats<W> dgate{};
    Floats<W> dup{};
    Floats<W> result{};
    if (source != kIdleRow) {
      const auto d = Pack<T, W>::load(dy + row * h.width + col);
      h.template for_each_point<W>(row, source, col, [&](int i, const GluPoint<T>& point) {
        sum += d[i] * point.y;
        dgate[i] = gate * d[i] * point.dgate;
        dup[i] = gate * d[i] * point.dup;
        result[i] = gate * point.y;
      });
    }
    Pack<T, W>::of(dgate).store(dpre + 2 * row * h.width + col);
    Pack<T, W>::of(dup).store(dpre + (2 * row + 1) * h.width + col);
    if (y != nullptr) Pack<T, W>::of(result).store(y + row * h.width + col);
  }
  sum = warp_reduce<Add>(sum);
  if (source != kIdleRow && lane_index() == 0) dgates[source] = sum;
}

bool forward(Launch& launch, const ExpertActivation& op) {
  dispatch_width(op.y.dtype(), rows_are_packed(op.y, op.hidden.pre, op.hidden.bias),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(forward_kernel<T, W>, warp_for_each(op.y.rows()), Hidden<T>(op.hidden),
                          op.y.as<T>());
                 });
  return true;
}

bool backward(Launch& launch, const ExpertActivationBackward& op) {
  dispatch_width(op.dy.dtype(),
                 rows_are_packed(op.dy, op.hidden.pre, op.hidden.bias, op.dpre, op.y),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(backward_kernel<T, W>, warp_for_each(op.dy.rows()), Hidden<T>(op.hidden),
                          op.dy.as<T>(), op.dpre.as<T>(), op.dgates.as<float>(), op.y.as<T>());
                 });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", forward, {"bias", "gelu", "limit"}),
                                  variant("packed", backward, {"bias", "gelu", "limit", "y"})});
});

}  // namespace
}  // namespace kiln::cuda
