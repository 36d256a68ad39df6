#include "ops/dequantize.h"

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

void compute(const Dequantize& op, Values& v) {
  const Vector& codes = v["codes"];
  const Vector& scales = v["scales"];
  Vector& y = v["y"];
  for (int64_t i = 0; i < std::ssize(y); ++i) {
    const int64_t pair = whole(codes[i / 2]);
    y[i] = scales[i / 64] * (op.fp8 ? e4m3_value(whole(codes[i]))
                                    : kNf4Levels.at(i % 2 == 0 ? pair / 16 : pair % 16));
  }
}

void compute(const Fp8Dequantize& op, Values& v) {
  v["y"].resize(op.shape().size());
  compute(op.plain, v);
  fill_cast(op.cast, v["y"], op.shape()[1], v);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Dequantize>(compute), reference<Fp8Dequantize>(compute)};
});

}  // namespace

}  // namespace kiln::lab::float64
