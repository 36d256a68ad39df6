#include "ops/rope.h"

#include <complex>

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const Rope& op, Values& v) {
  const int64_t half = op.pairs();
  const Vector& frequencies = v["frequencies"];
  for (int64_t token = 0; token < op.qkv.rows(); ++token) {
    const double position = op.positions ? v["positions"][token] : real(token % op.qkv.shape()[1]);
    for (int64_t head = 0; head < op.shape.heads + op.shape.kv_heads; ++head) {
      double* x = &v["qkv"][token * op.qkv.cols() + head * op.shape.head_size];
      for (int64_t i = 0; i < half; ++i) {
        const double angle =
            static_cast<float>(position * frequencies[i]);  // The op defines it so.
        const std::complex turned = std::complex(x[i], x[half + i]) *
                                    std::polar<double>(op.factor, op.inverse ? -angle : angle);
        x[i] = turned.real();
        x[half + i] = turned.imag();
      }
    }
  }
}

const Registration<Reference> kReferences([] { return std::vector{reference<Rope>(compute)}; });

}  // namespace
}  // namespace kiln::lab::float64
