#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/warp_head.cuh"
#include "ops/delta_net.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = DeltaShape::kTaps;
constexpr int kHalo = kTaps - 1;
constexpr int kRun = 32;      // The tokens of one warp.
constexpr int kInFlight = 4;  // The tokens that it loads before it uses any.

template <class T>
struct Problem {
  template <class TypedOp>
  explicit Problem(const TypedOp& op)
      : x(op.x.template as<T>()),
        weight(op.weight.template as<float>()),
        starts(op.sequence_starts.template as<int32_t>()),
        shape(op.shape),
        seq(static_cast<int>(op.x.shape()[1])),
        heads(static_cast<int>(2 * shape.key_heads + shape.value_heads)),
        row_runs(static_cast<int>(ceil_div(seq, kRun))),
        runs(op.x.shape()[0] * row_runs) {}

  [[nodiscard]] Grid grid() const {
    return {ceil_div(runs * heads * kWarp, kThreads), kThreads, 0, Start::kEarly};
  }

  const T* x;
  const float* weight;
  const int32_t* starts;
  DeltaShape shape;
  int seq, heads, row_runs;
  int64_t runs;
};

/// The convolution of one head, as it slides along a run of tokens.
template <class T, bool Packed>
struct Slider {
  using Head = WarpHead<T, Packed>;
  static constexpr int kW = Head::kW;

  __device__ explicit Slider(const Problem<T>& problem)
      : p(problem), run(thread_index() / kWarp / p.heads) {
    const DeltaShape& s = p.shape;
    const int64_t index = thread_index() / kWarp % p.heads;
    is_normed = index < 2 * s.key_heads;
    head.size = static_cast<int>(is_normed ? s.key_size : s.value_size);
    column = is_normed ? index * s.key_size : s.value_column(index - 2 * s.key_heads);
    scale = index < s.key_heads ? rsqrtf(static_cast<float>(s.key_size)) : 1;
    row_start = run / p.row_runs * p.seq;
    first = static_cast<int>(run % p.row_runs) * kRun;
    end = min(first + kRun, p.seq);
  }

  /// Loads the weights, and the tokens before the run.
  __device__ void begin() {
#pragma unroll
    for (int i = 0; i < kTaps * kW; ++i)
      taps[i % kTaps][i / kTaps] = Head::first() + i / kTaps < head.size
                                       ? p.weight[(column + Head::first()) * kTaps + i]
                                       : 0;
    const int depth = depth_of(first);
#pragma unroll
    for (int back = 1; back <= kHalo; ++back)
      window[kTaps - back] = back <= depth ? load_x(first - back).floats() : Floats<kW>{};
  }

  // In these, a token past the end of the row counts as the last one.
  [[nodiscard]] __device__ int64_t place(int t, int64_t stride) const {
    return (row_start + min(t, p.seq - 1)) * stride + column;
  }
  [[nodiscard]] __device__ typename Head::P load_x(int t) const {
    return head.load(p.x + place(t, p.shape.width()));
  }
  /// How many tokens of its sequence come before this one.
  [[nodiscard]] __device__ int depth_of(int t) const {
    return t - (p.starts != nullptr ? p.starts[row_start + min(t, p.seq - 1)] : 0);
  }

  /// Moves on by a token, and returns the sums before SiLU.
  __device__ Floats<kW> slide(const typename Head::P& x, int depth) {
    Floats<kW> sums{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (tap == kHalo) {
        window[tap] = x.floats();
      } else {
        window[tap] = depth > 0 ? window[tap + 1] : Floats<kW>{};
      }
#pragma unroll
      for (int i = 0; i < kW; ++i) sums[i] += taps[tap][i] * window[tap][i];
    }
    return sums;
  }

  const Problem<T>& p;
  int64_t run;
  int64_t column = 0;
  int64_t row_start = 0;
  Head head{};
  int first = 0;
  int end = 0;
  bool is_normed = false;
  float scale = 1;
  Floats<kW> taps[kTaps]{}, window[kTaps]{};
};

/// A warp for each head of each run of tokens.
template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Problem<T> p, T* y) {
  using Own = Slider<T, Packed>;
  await_previous_kernel();
  Own own(p);
  if (own.run >= p.runs) return;
  own.begin();
  for (int first = own.first; first < own.end; first += kInFlight) {
    typename Own::Head::P x[kInFlight];
    int depths[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      x[j] = own.load_x(first + j);
      depths[j] = own.depth_of(first + j);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      auto values = own.slide(x[j], depths[j]);
#pragma unroll
      for (float& value : values.at) value *= sigmoid_for<T>(value);
      const float factor =
          own.is_normed ? own.scale * rsqrtf(Own::Head::dot(values, values) + kL2Epsilon) : 1;
#pragma unroll
      for (float& value : values.at) value *= factor;
      if (first + j < own.end)
        own.head.store(values, y + own.place(first + j, p.shape.qkv_width()));
    }
  }
}

/// From the gradient of y to that of the `sums` before SiLU.
template <class T, bool Packed, int W>
__device__ Floats<W> sums_grad(const Slider<T, Packed>& own, const Floats<W>& sums, Floats<W> d) {
  Floats<W> values;
  Floats<W> slopes;
#pragma unroll
  for (int i = 0; i < W; ++i) {
    const SwigluPoint<T> point(sums[i], 1);
    values[i] = point.y();
    slopes[i] = point.dgate(1);
  }
  if (own.is_normed) {
    const float inverse = rsqrtf(own.head.dot(values, values) + kL2Epsilon);
    const float along = own.head.dot(values, d) * inverse * inverse;
#pragma unroll
    for (int i = 0; i < W; ++i) d[i] = (d[i] - along * values[i]) * (inverse * own.scale);
  }
#pragma unroll
  for (int i = 0; i < W; ++i) d[i] *= slopes[i];
  return d;
}

/// The gradients of x at the tokens under the convolution, which later tokens still add to.
template <int W>
struct Pending {
  /// Moves on by a token with this gradient, and returns that of the token that has left.
  __device__ Floats<W> add(const Floats<W> (&taps)[kTaps], const Floats<W>& d, int depth) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      at[tap] = tap < kHalo ? at[tap + 1] : Floats<W>{};
      if (kHalo - tap > depth) continue;
#pragma unroll
      for (int i = 0; i < W; ++i) at[tap][i] += taps[tap][i] * d[i];
    }
    return at[0];
  }

  Floats<W> at[kTaps]{};
};

/// Adds a token's share to the gradient of the taps, which is (channel, tap).
template <class Own>
__device__ void add_tap_grads(const Own& own, const Floats<Own::kW>& dsums,
                              Floats<kTaps * Own::kW>& dtaps) {
#pragma unroll
  for (int i = 0; i < kTaps * Own::kW; ++i)
    dtaps[i] += own.window[i % kTaps][i / kTaps] * dsums[i / kTaps];
}

/// The forward kernel's layout, but a warp goes on for three tokens, whose gradients reach back
/// into its run.
template <class T, bool Packed, bool Trains>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Problem<T> p, const T* dy, T* dx, PartialSums partial) {
  using Own = Slider<T, Packed>;
  using P = Own::Head::P;
  constexpr int kW = Own::kW;
  await_previous_kernel();
  Own own(p);
  if (own.run >= p.runs) return;
  own.begin();
  Pending<kW> pending;
  Floats<kTaps * kW> dtaps{};
  for (int first = own.first; first < own.end + kHalo; first += kInFlight) {
    P x[kInFlight];
    P d[kInFlight];
    int depths[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      x[j] = own.load_x(first + j);
      d[j] =
          first + j < p.seq ? own.head.load(dy + own.place(first + j, p.shape.qkv_width())) : P{};
      depths[j] = own.depth_of(first + j);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int t = first + j;
      const Floats<kW> dsums = sums_grad(own, own.slide(x[j], depths[j]), d[j].floats());
      const Floats<kW> done = pending.add(own.taps, dsums, depths[j]);
      if (t >= own.first + kHalo && t < own.end + kHalo)
        own.head.store(done, dx + own.place(t - kHalo, p.shape.width()));
      if (Trains && t < own.end) add_tap_grads(own, dsums, dtaps);
    }
  }
  if constexpr (Trains) {
    float* to = partial.row(own.run) + (own.column + Own::Head::first()) * kTaps;
#pragma unroll
    for (int i = 0; i < kTaps * kW; ++i) {
      if (Own::Head::first() + i / kTaps < own.head.size) to[i] = dtaps[i];
    }
  }
}

bool forward(Launch& launch, const DeltaConv& op) {
  dispatch_heads(
      op.shape,
      [&]<class T, bool Packed>(T, std::bool_constant<Packed>) {
        const Problem<T> p(op);
        launch(forward_kernel<T, Packed>, p.grid(), p, op.y.as<T>());
      },
      op.x, op.y);
  return true;
}

bool backward(Launch& launch, const DeltaConvBackward& op) {
  dispatch_heads(
      op.shape,
      [&]<class T, bool Packed>(T, std::bool_constant<Packed>) {
        const Problem<T> p(op);
        const PartialSums sums = op.dweight ? make_partial_sums(launch, p.runs, op.dweight.size(),
                                                                {op.dweight}, op.accumulate)
                                            : PartialSums{};
        launch(op.dweight ? backward_kernel<T, Packed, true> : backward_kernel<T, Packed, false>,
               p.grid(), p, op.dy.as<T>(), op.dx.as<T>(), sums);
        if (op.dweight) finish_column_sums(launch, sums);
      },
      op.x, op.dy, op.dx);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("packed", forward, {"heads", "head_size", "sequence_starts"}),
                  variant("packed", backward,
                          {"heads", "head_size", "sequence_starts", "no dweight", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda
