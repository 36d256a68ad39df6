#include "ops/quantized_matmul.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// A sign, four bits of exponent with a bias of 7, and three of fraction.
double e4m3_value(int64_t code) {
  const int64_t exponent = code / 8 % 16;
  const double fraction = real(code % 8) / 8;
  return (code < 128 ? 1 : -1) *
         (exponent == 0 ? fraction / 64 : (1 + fraction) * std::exp2(real(exponent) - 7));
}

Vector dequantized(Quantization format, Values& v) {
  const Vector& codes = v["codes"];
  const Vector& scales = v["scales"];
  Vector weights(scales.size() * 64);
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const int64_t byte = whole(codes[has_four_bits(format) ? i / 2 : i]);
    const int64_t half = i % 2 == 0 ? byte / 16 : byte % 16;
    const std::array values{0.0, double{kNf4Levels.at(half)}, e4m3_value(byte), real(half - 8),
                            real(byte - byte / 128 * 256)};
    weights[i] = scales[i / 64] * values.at(static_cast<std::size_t>(format));
  }
  return weights;
}

void compute(const Dequantize& op, Values& v) { v["y"] = dequantized(op.weights.format, v); }

template <class Quantized>
void multiply_dequantized(const Quantized& op, Values& v) {
  v["weight"] = dequantized(op.weights.format, v);
  apply_in_float64(op.plain, v);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Dequantize>(compute),
                     reference<QuantizedMatmul>(multiply_dequantized),
                     reference<QuantizedExpertMatmul>(multiply_dequantized)};
});

}  // namespace

}  // namespace kiln::lab::float64
