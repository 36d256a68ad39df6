#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const Fp8Cast& op, Values& v) { fill_cast(op.cast, v["x"], op.x.cols(), v); }
void compute(const Fp8Matmul& op, Values& v) { add_fp8_product(v["y"], op.product, v); }

void compute(const Fp8Rescale& op, Values& v) {
  for (int64_t i = 0; i < op.amax.cols(); ++i) {
    double* scale = &v["scales"][i * kScaleFloats];
    double history = op.keep * scale[2];
    for (int64_t at = i; at < op.amax.size(); at += op.amax.cols())
      history = std::max(history, v["amax"][at]);
    const double factor = std::exp2(std::ceil(std::log2(64 / history)));
    std::ranges::copy(Vector{1 / factor, factor, history, 0}, scale);
  }
}

void compute(const Fp8Dither& op, Values& v) {
  const double step = op.clock != nullptr ? real(op.clock->step) : 0;
  const double by = std::exp2(-std::fmod(step * (1 + std::sqrt(5.0)) / 2, 1));
  for (int64_t at = 0; at < op.scales.size(); at += kScaleFloats) {
    const double* scale = &v["scales"][at];
    std::ranges::copy(Vector{scale[0] / by, scale[1] * by, scale[2], 0}, &v["result"][at]);
  }
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Fp8Cast>(compute), reference<Fp8Matmul>(compute),
                     reference<Fp8Rescale>(compute), reference<Fp8Dither>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
