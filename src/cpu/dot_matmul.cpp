#include "cpu/dot_matmul.h"

#include <omp.h>

#include <array>

#include "cpu/simd.h"
#include "cpu/vector_register.h"

namespace kiln::cpu {
namespace {

/// For one row, so many are not worth sharing among threads.
constexpr int64_t kFewWeights = 1 << 16;

template <class Weight>
struct Operands {
  const float* x;
  const Weight* weight;
  const float* bias;
  float* y;
  int64_t rows, inputs, outputs;
  bool accumulate;
};

/// The sums for `Rows` rows and a few outputs, which all stay in registers. The outputs lie
/// `stride` apart, and the next tile has the one after each. So the weights are read as a few long
/// streams, which the processor foresees.
template <int Lanes, int Rows, class Weight>
class Tile {
 public:
  /// AVX-512 has 32 registers, and the others 16.
  static constexpr int kOutputs = Lanes == 16 ? 6 : 3;

  [[gnu::always_inline]] Tile(const Operands<Weight>& op, int64_t row, Span outputs, int64_t stride)
      : op_(op),
        x_(op.x + row * op.inputs),
        y_(op.y + row * op.outputs),
        outputs_(outputs),
        stride_(stride) {
    // Past the last output, the tile repeats that one, and stores nothing.
#pragma GCC unroll 6
    for (int o = 0; o < kOutputs; ++o)
      weights_[o] = op.weight + std::min(outputs.first + o * stride, outputs.end() - 1) * op.inputs;
  }

  [[gnu::always_inline]] void compute() {
    int64_t at = 0;
    for (; at + Lanes <= op_.inputs; at += Lanes) add_products(at, Lanes);
    if (at < op_.inputs) add_products(at, op_.inputs - at);
#pragma GCC unroll 6
    for (int o = 0; o < kOutputs; ++o) {
      const int64_t output = outputs_.first + o * stride_;
      if (output >= outputs_.end()) break;
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        float& y = y_[r * op_.outputs + output];
        y = sums_[o][r].sum() + (op_.bias != nullptr ? op_.bias[output] : 0) +
            (op_.accumulate ? y : 0);
      }
    }
  }

 private:
  [[gnu::always_inline]] void add_products(int64_t at, int64_t count) {
    std::array<Register<Lanes>, kOutputs> weights;
#pragma GCC unroll 6
    for (int o = 0; o < kOutputs; ++o) weights[o].load(weights_[o] + at, count);
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      Register<Lanes> x;
      x.load(x_ + r * op_.inputs + at, count);
#pragma GCC unroll 6
      for (int o = 0; o < kOutputs; ++o) sums_[o][r].value += x.value * weights[o].value;
    }
  }

  const Operands<Weight>& op_;
  const float* x_;
  float* y_;
  Span outputs_;
  int64_t stride_;
  std::array<const Weight*, kOutputs> weights_;
  std::array<std::array<Register<Lanes>, Rows>, kOutputs> sums_{};
};

/// Takes `Rows` rows at a time from `row` on, and returns the first row that is left.
template <int Lanes, int Rows, class Weight>
[[gnu::always_inline]] inline int64_t compute_rows(const Operands<Weight>& op, int64_t row,
                                                   Span outputs) {
  using Sums = Tile<Lanes, Rows, Weight>;
  const int64_t stride = ceil_div(outputs.count, Sums::kOutputs);
  for (; row + Rows <= op.rows; row += Rows) {
    for (int64_t i = 0; i < stride; ++i)
      Sums(op, row, {outputs.first + i, outputs.count - i}, stride).compute();
  }
  return row;
}

template <int Lanes, class Weight>
[[gnu::always_inline]] inline void compute_strip(const Operands<Weight>& op, Span outputs) {
  compute_rows<Lanes, 1>(op, compute_rows<Lanes, 4>(op, 0, outputs), outputs);
}

#ifdef __x86_64__
template <class Weight>
[[gnu::target("avx512f,avx512bw,avx512vl,fma")]] void strip_with_avx512(const Operands<Weight>& op,
                                                                        Span outputs) {
  compute_strip<16>(op, outputs);
}

template <class Weight>
[[gnu::target("avx2,fma")]] void strip_with_avx2(const Operands<Weight>& op, Span outputs) {
  compute_strip<8>(op, outputs);
}
#endif

template <class Weight>
void strip(const Operands<Weight>& op, Span outputs) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return strip_with_avx512(op, outputs);
  if (__builtin_cpu_supports("avx2")) return strip_with_avx2(op, outputs);
#endif
  compute_strip<4>(op, outputs);
}

template <class Weight>
void multiply(const Matmul& op) {
  const Operands<Weight> operands{op.x.as<float>(),    op.weight.as<Weight>(),
                                  op.bias.as<float>(), op.y.as<float>(),
                                  op.x.rows(),         op.x.cols(),
                                  op.y.cols(),         op.accumulate};
  // A strip has whole tiles. With several rows it is narrow, so that its weights stay in the cache
  // while all rows go by.
  const int threads = op.weight.size() > kFewWeights ? omp_get_max_threads() : 1;
  const int64_t share = round_up(ceil_div(operands.outputs, threads), 6);
  const int64_t width = operands.rows > 1 ? std::min<int64_t>(share, 48) : share;
  for_pieces(operands.outputs, width,
             [&](int64_t first, int64_t count) { strip(operands, {first, count}); });
}

}  // namespace

void dot_matmul(const Matmul& op) {
  op.weight.dtype() == DType::kBF16 ? multiply<uint16_t>(op) : multiply<float>(op);
}

}  // namespace kiln::cpu
