#include "cpu/dot_matmul.h"

#include <omp.h>

#include <array>

#include "cpu/simd.h"
#include "cpu/vector_register.h"

namespace kiln::cpu {
namespace {

template <class Weight>
struct Operands {
  const float* x;
  const Weight* weight;
  const float* bias;
  float* y;
  int64_t rows, inputs, outputs;
  bool accumulate;
};

/// The sums for `Rows` rows and a few outputs, which all stay in registers.
template <int Lanes, int Rows, class Weight>
class Tile {
 public:
  /// AVX-512 has 32 registers, and the others 16.
  static constexpr int kOutputs = Lanes == 16 ? 6 : 3;

  [[gnu::always_inline]] Tile(const Operands<Weight>& op, int64_t row, int64_t output)
      : op_(op), x_(op.x + row * op.inputs), y_(op.y + row * op.outputs), output_(output) {
    // Past the last output, the tile repeats that one, and stores nothing.
#pragma GCC unroll 6
    for (int o = 0; o < kOutputs; ++o)
      weights_[o] = op.weight + std::min(output + o, op.outputs - 1) * op.inputs;
  }

  [[gnu::always_inline]] void compute() {
    int64_t at = 0;
    for (; at + Lanes <= op_.inputs; at += Lanes) add_products(at, Lanes);
    if (at < op_.inputs) add_products(at, op_.inputs - at);
#pragma GCC unroll 6
    for (int o = 0; o < kOutputs; ++o) {
      if (output_ + o >= op_.outputs) break;
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        float& y = y_[r * op_.outputs + output_ + o];
        y = sums_[o][r].sum() + (op_.bias != nullptr ? op_.bias[output_ + o] : 0) +
            (op_.accumulate ? y : 0);
      }
    }
  }

 private:
  [[gnu::always_inline]] void add_products(int64_t at, int64_t count) {
    // A tile reads several short rows at once, which the processor fails to foresee. The next
    // tile's weights lie right after this one's, so they are asked for as one rising stream.
#pragma GCC unroll 6
    for (int64_t line = 0; line < int64_t{kOutputs} * Lanes; line += kCacheLine / sizeof(Weight))
      __builtin_prefetch(weights_[0] + kOutputs * (op_.inputs + at) + line);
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
  int64_t output_;
  std::array<const Weight*, kOutputs> weights_;
  std::array<std::array<Register<Lanes>, Rows>, kOutputs> sums_{};
};

/// Takes `Rows` rows at a time from `row` on, and returns the first row that is left.
template <int Lanes, int Rows, class Weight>
[[gnu::always_inline]] inline int64_t compute_rows(const Operands<Weight>& op, int64_t row,
                                                   Span outputs) {
  using Sums = Tile<Lanes, Rows, Weight>;
  for (; row + Rows <= op.rows; row += Rows) {
    for (int64_t output = outputs.first; output < outputs.end(); output += Sums::kOutputs)
      Sums(op, row, output).compute();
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
  // A strip has whole tiles, and its weights stay in the cache while all rows go by.
  const int64_t width =
      std::min<int64_t>(round_up(ceil_div(operands.outputs, omp_get_max_threads()), 6), 48);
  for_pieces(operands.outputs, width,
             [&](int64_t first, int64_t count) { strip(operands, {first, count}); });
}

}  // namespace

void dot_matmul(const Matmul& op) {
  op.weight.dtype() == DType::kBF16 ? multiply<uint16_t>(op) : multiply<float>(op);
}

}  // namespace kiln::cpu
