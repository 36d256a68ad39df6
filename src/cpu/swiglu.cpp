#include "ops/swiglu.h"

#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void forward_row(const float* gate, float* y, int64_t width) {
  const float* up = gate + width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) y[i] = gate[i] / (1 + simd_exp(-gate[i])) * up[i];
}

void backward_row(const float* dy, const float* gate, float* dgate, int64_t width) {
  const float* up = gate + width;
  float* dup = dgate + width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float sigmoid = 1 / (1 + simd_exp(-gate[i]));
    dgate[i] = dy[i] * up[i] * sigmoid * (1 + gate[i] * (1 - sigmoid));
    dup[i] = dy[i] * gate[i] * sigmoid;
  }
}

bool swiglu(Call& call, const Swiglu& op) {
  if (call.dry()) return true;
  const int64_t width = op.y.cols();
  for_simd_pieces(op.y.rows(), 1, [&](int64_t row, int64_t) {
    forward_row(op.x.as<float>() + 2 * row * width, op.y.as<float>() + row * width, width);
  });
  return true;
}

bool swiglu_backward(Call& call, const SwigluBackward& op) {
  if (call.dry()) return true;
  const int64_t width = op.dy.cols();
  for_simd_pieces(op.dy.rows(), 1, [&](int64_t row, int64_t) {
    backward_row(op.dy.as<float>() + row * width, op.x.as<float>() + 2 * row * width,
                 op.dx.as<float>() + 2 * row * width, width);
    if (op.y)
      forward_row(op.x.as<float>() + 2 * row * width, op.y.as<float>() + row * width, width);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", swiglu), variant("cpu", swiglu_backward, {"y"})});
});

}  // namespace
}  // namespace kiln::cpu
