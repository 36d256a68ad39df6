#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/warp_head.cuh"
#include "ops/delta_net.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // The heads that a warp loads before it uses any.

template <class T>
struct Problem {
  template <class TypedOp>
  explicit Problem(const TypedOp& op)
      : mixed(op.mixed.template as<T>()),
        x(op.x.template as<T>()),
        weight(op.weight.template as<float>()),
        shape(op.shape),
        tokens(op.x.rows()),
        sets(static_cast<int>(ceil_div(shape.value_heads, kInFlight))),
        epsilon(op.epsilon) {}

  const T *mixed, *x;
  const float* weight;
  DeltaShape shape;
  int64_t tokens;
  int sets;  ///< Of heads in a token.
  float epsilon;
};

/// Some heads of one token. Heads past the last one repeat it.
template <class T, bool Packed>
struct HeadSet {
  using Head = WarpHead<T, Packed>;

  __device__ HeadSet(const Problem<T>& problem, int64_t index)
      : p(problem),
        head{static_cast<int>(p.shape.value_size)},
        token(index / p.sets),
        first(index % p.sets * kInFlight) {
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      mixed[j] = head.load(p.mixed + in_y(j));
      z[j] = head.load(p.x + in_x(j));
    }
  }

  [[nodiscard]] __device__ bool has(int j) const { return first + j < p.shape.value_heads; }
  [[nodiscard]] __device__ int64_t column(int j) const {
    return min(first + j, p.shape.value_heads - 1) * head.size;
  }
  [[nodiscard]] __device__ int64_t in_y(int j) const {
    return token * p.shape.value_width() + column(j);
  }
  [[nodiscard]] __device__ int64_t in_x(int j) const {
    return token * p.shape.width() + p.shape.qkv_width() + column(j);
  }
  [[nodiscard]] __device__ float rstd(int j) const {
    return rsqrtf(Head::dot(mixed[j].floats(), mixed[j].floats()) / static_cast<float>(head.size) +
                  p.epsilon);
  }

  const Problem<T>& p;
  Head head;
  int64_t token, first;
  typename Head::P mixed[kInFlight], z[kInFlight];
};

template <class T>
__device__ auto weight_of(const Problem<T>& p) {
  return WarpHead<float, false>{static_cast<int>(p.shape.value_size)}.load(p.weight);
}

/// A warp for each set.
template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Problem<T> p, T* y) {
  constexpr int kW = WarpHead<T, Packed>::kW;
  await_previous_kernel();
  if (thread_index() / kWarp >= p.tokens * p.sets) return;
  const HeadSet<T, Packed> own(p, thread_index() / kWarp);
  const auto weight = weight_of(p);
#pragma unroll
  for (int j = 0; j < kInFlight; ++j) {
    const float rstd = own.rstd(j);
    Floats<kW> result;
#pragma unroll
    for (int i = 0; i < kW; ++i)
      result[i] = SwigluPoint<T>(own.z[j][i], own.mixed[j][i] * rstd * weight[i]).y();
    if (own.has(j)) own.head.store(result, y + own.in_y(j));
  }
}

/// A warp for each partial row, which takes every `partial.count`-th set.
template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Problem<T> p, const T* dy, T* dmixed, T* dx,
                    PartialSums partial) {
  using Head = WarpHead<T, Packed>;
  constexpr int kW = Head::kW;
  await_previous_kernel();
  const int64_t warp = thread_index() / kWarp;
  if (warp >= partial.count) return;
  const auto weight = weight_of(p);
  Floats<kW> dweight{};
  for (int64_t index = warp; index < p.tokens * p.sets; index += partial.count) {
    const HeadSet<T, Packed> own(p, index);
    typename Head::P d[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) d[j] = own.head.load(dy + own.in_y(j));
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (!own.has(j)) break;
      const float rstd = own.rstd(j);
      Floats<kW> normed;
      Floats<kW> dz;
      Floats<kW> g;
#pragma unroll
      for (int i = 0; i < kW; ++i) {
        normed[i] = own.mixed[j][i] * rstd;
        const SwigluPoint<T> point(own.z[j][i], normed[i] * weight[i]);
        dz[i] = point.dgate(d[j][i]);
        dweight[i] += point.dup(d[j][i]) * normed[i];
        g[i] = point.dup(d[j][i]) * weight[i];
      }
      const float along = Head::dot(g, normed) / static_cast<float>(own.head.size);
#pragma unroll
      for (int i = 0; i < kW; ++i) g[i] = rstd * (g[i] - normed[i] * along);
      own.head.store(g, dmixed + own.in_y(j));
      own.head.store(dz, dx + own.in_x(j));
    }
  }
  if (partial.data != nullptr)
    WarpHead<float, false>{static_cast<int>(p.shape.value_size)}.store(dweight, partial.row(warp));
}

Grid grid_of(int64_t warps) {
  return {ceil_div(warps * kWarp, kThreads), kThreads, 0, Start::kEarly};
}

bool forward(Launch& launch, const GatedNorm& op) {
  dispatch_heads(
      op.shape,
      [&]<class T, bool Packed>(T, std::bool_constant<Packed>) {
        const Problem<T> p(op);
        launch(forward_kernel<T, Packed>, grid_of(p.tokens * p.sets), p, op.y.as<T>());
      },
      op.x, op.mixed, op.y);
  return true;
}

bool backward(Launch& launch, const GatedNormBackward& op) {
  constexpr int64_t kMostParts = 8192;
  dispatch_heads(
      op.shape,
      [&]<class T, bool Packed>(T, std::bool_constant<Packed>) {
        const Problem<T> p(op);
        PartialSums sums{};
        sums.count = p.tokens * p.sets;
        if (op.dweight)
          sums = make_partial_sums(launch, std::min(sums.count, kMostParts), op.dweight.size(),
                                   {op.dweight}, op.accumulate);
        launch(backward_kernel<T, Packed>, grid_of(sums.count), p, op.dy.as<T>(), op.dmixed.as<T>(),
               op.dx.as<T>(), sums);
        if (op.dweight) finish_column_sums(launch, sums);
      },
      op.x, op.mixed, op.dy, op.dmixed, op.dx);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("packed", forward, {"heads", "head_size", "epsilon"}),
       variant("packed", backward, {"heads", "head_size", "epsilon", "no dweight", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda
