#include "cpu/quantized_matmul.h"
#include <omp.h>
#include "cpu/code_registers.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

struct Product {
  const float *x, *scales, *bias;
  const uint8_t* codes;
  float* y;
  int64_t rows, inputs, outputs;
  bool accumulate;
};

/// The sums for `Rows` rows and a few outputs. As in dot_matmul.cpp, the outputs lie `stride` apart
/// so that the weights are read as long streams, and past the last output the tile repeats it.
template <int Lanes, Quantization Format, int Rows>
struct CodeTile {
  static constexpr int kOutputs = Lanes == 16 ? 4 : 2;

  static void compute(const Product& p, int64_t row, Span outputs, int64_t stride) {
    std::array<int64_t, kOutputs> starts{};
    for (int o = 0; o < kOutputs; ++o)
      starts[o] = std::min(outputs.first + o * stride, outputs.end() - 1) * p.inputs;
    std::array<std::array<Register<Lanes>, Rows>, kOutputs> sums{};
    for (int64_t block = 0; block < p.inputs; block += kQuantizationBlock) {
#pragma GCC unroll 4
      for (int o = 0; o < kOutputs; ++o)
        add_block(p, p.x + row * p.inputs + block, starts[o] + block, sums[o]);
    }
#pragma GCC unroll 4
    for (int o = 0; o < kOutputs; ++o) {
      const int64_t output = outputs.first + o * stride;
      if (output >= outputs.end()) break;
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
        float& y = p.y[(row + r) * p.outputs + output];
        y = sums[o][r].sum() + (p.bias != nullptr ? p.bias[output] : 0) + (p.accumulate ? y : 0);
      }
    }
  }

  static void add_block(const Product& p, const float* x, uint64_t first,
                        std::array<Register<Lanes>, Rows>& sums) {
    const float scale = p.scales[first / kQuantizationBlock];
    const uint8_t* codes = p.codes + (has_four_bits(Format) ? first / 2 : first);
#pragma GCC unroll 4
    for (int64_t at = 0; at < kQuantizationBlock; at += int64_t{2} * Lanes) {
      std::array<Register<Lanes>, 2> weights{};
      CodeRegisters<Lanes, Format>::decode(codes + code_bytes(at, Format), scale, weights);
      // GCC 11 does not unroll a loop whose condition makes a temporary.
      constexpr int64_t kProducts = int64_t{2} * Rows;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kProducts; ++i) {
        Register<Lanes> own;
        own.load(x + i / 2 * p.inputs + at + i % 2 * Lanes, Lanes);
        sums[i / 2].value += own.value * weights[i % 2].value;
      }
    }
  }

  /// Takes `Rows` rows at a time from `row` on, and returns the first row that is left.
  static int64_t compute_rows(const Product& p, int64_t row, Span outputs) {
    const int64_t stride = ceil_div(outputs.count, kOutputs);
    for (; row + Rows <= p.rows; row += Rows) {
      for (int64_t i = 0; i < stride; ++i)
        compute(p, row, {outputs.first + i, outputs.count - i}, stride);
    }
    return row;
  }
};

template <int Lanes, Quantization Format>
void strip_of_codes(const Product& p, Span outputs) {
  const int64_t row = CodeTile<Lanes, Format, 4>::compute_rows(p, 0, outputs);
  CodeTile<Lanes, Format, 1>::compute_rows(p, row, outputs);
}

#ifdef __x86_64__
template <Quantization Format>
[[gnu::target("avx512f,avx512bw,avx512vl,fma"),
  gnu::flatten]] void codes_with_avx512(const Product& p, Span outputs) {
  strip_of_codes<16, Format>(p, outputs);
}

template <Quantization Format>
[[gnu::target("avx2,f16c,fma"), gnu::flatten]] void codes_with_avx2(const Product& p,
                                                                    Span outputs) {
  strip_of_codes<8, Format>(p, outputs);
}
#endif

using StripKernel = void (*)(const Product&, Span);

template <Quantization Format>
StripKernel kernel_with([[maybe_unused]] int lanes) {
#ifdef __x86_64__
  if (lanes == 16) return codes_with_avx512<Format>;
  if (lanes == 8) return codes_with_avx2<Format>;
#endif
  return strip_of_codes<4, Format>;
}

StripKernel kernel_for(Quantization format, int lanes) {
  using enum Quantization;
  if (format == kNf4) return kernel_with<kNf4>(lanes);
  if (format == kInt4) return kernel_with<kInt4>(lanes);
  return format == kFp8 ? kernel_with<kFp8>(lanes) : kernel_with<kInt8>(lanes);
}

/// Puts x in the order of CodeRegisters's weights.
const float* evens_then_odds(const Tensor& x, int64_t lanes, float* to) {
  const float* from = x.as<float>();
  for (int64_t first = 0; first < x.size(); first += 2 * lanes) {
    for (int64_t i = 0; i < lanes; ++i) {
      to[first + i] = from[first + 2 * i];
      to[first + lanes + i] = from[first + 2 * i + 1];
    }
  }
  return to;
}

bool quantized_by_dots(Call& call, const QuantizedMatmul& op) {
  const Tensor scratch = call.scratch(op.plain.x.shape());
  if (!call.dry()) dot_matmul(op, scratch.as<float>());
  return true;
}

// For the many rows of a loss, BLAS is faster even after the weights have been expanded.
const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("dot", quantized_by_dots, {"no weight", "format", "bias", "accumulate"},
                          Use::kOnRequest)});
});

}  // namespace

int widest_lanes() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return 16;
  if (__builtin_cpu_supports("avx2")) return 8;
#endif
  return 4;
}

void dot_matmul(const QuantizedMatmul& op, float* scratch, int lanes) {
  const Matmul& plain = op.plain;
  const QuantizedWeights& weights = op.weights;
  const Product product{has_four_bits(weights.format) ? evens_then_odds(plain.x, lanes, scratch)
                                                      : plain.x.as<float>(),
                        weights.scales.as<float>(),
                        plain.bias.as<float>(),
                        weights.codes.as<uint8_t>(),
                        plain.y.as<float>(),
                        plain.x.rows(),
                        plain.x.cols(),
                        plain.y.cols(),
                        plain.accumulate};
  const StripKernel kernel = kernel_for(weights.format, lanes);
  // With several rows a strip is narrow, so that its codes stay in the cache while all rows go by.
  const int64_t share = round_up(ceil_div(product.outputs, omp_get_max_threads()), 4);
  for_pieces(product.outputs, product.rows > 1 ? std::min<int64_t>(share, 64) : share,
             [&](int64_t first, int64_t count) { kernel(product, {first, count}); });
}

}  // namespace kiln::cpu
