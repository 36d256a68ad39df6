#include "cpu/gelu.h"
#include "cpu/activation.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void forward(const float* x, float* y, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = activation<true>(x[i]);
}

void backward(const float* dy, const float* x, float* dx, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) dx[i] = dy[i] * activation_slope<true>(x[i]);
}

bool gelu(Call& call, const Gelu& op) {
  if (!call.dry()) apply_gelu(op);
  return true;
}

bool gelu_backward(Call& call, const GeluBackward& op) {
  if (call.dry()) return true;
  for_simd_pieces(op.x.size(), kPiece, [&](int64_t first, int64_t count) {
    backward(op.dy.as<float>() + first, op.x.as<float>() + first, op.dx.as<float>() + first, count);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", gelu), variant("cpu", gelu_backward)});
});

}  // namespace

void apply_gelu(const Gelu& op) {
  for_simd_pieces(op.x.size(), kPiece, [&](int64_t first, int64_t count) {
    forward(op.x.as<float>() + first, op.y.as<float>() + first, count);
  });
}

}  // namespace kiln::cpu
