#include "ops/swiglu.h"

#include "cpu/activation.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

template <bool IsGelu>
void forward_row(const float* gate, float* y, int64_t width) {
  const float* up = gate + width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) y[i] = activation<IsGelu>(gate[i]) * up[i];
}

template <bool IsGelu>
void backward_row(const float* dy, const float* gate, float* dgate, int64_t width) {
  const float* up = gate + width;
  float* dup = dgate + width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float own_gate = gate[i];  // Its gradient may overwrite it.
    dgate[i] = dy[i] * up[i] * activation_slope<IsGelu>(own_gate);
    dup[i] = dy[i] * activation<IsGelu>(own_gate);
  }
}

template <class TypedOp>
void forward_row(const TypedOp& op, int64_t row, int64_t width) {
  const float* x = op.x.template as<float>() + 2 * row * width;
  float* y = op.y.template as<float>() + row * width;
  op.gelu ? forward_row<true>(x, y, width) : forward_row<false>(x, y, width);
}

bool swiglu(Call& call, const Swiglu& op) {
  if (call.dry()) return true;
  const int64_t width = op.y.cols();
  for_simd_pieces(op.y.rows(), 1, [&](int64_t row, int64_t) { forward_row(op, row, width); });
  return true;
}

bool swiglu_backward(Call& call, const SwigluBackward& op) {
  if (call.dry()) return true;
  const int64_t width = op.dy.cols();
  for_simd_pieces(op.dy.rows(), 1, [&](int64_t row, int64_t) {
    const float* dy = op.dy.as<float>() + row * width;
    const float* x = op.x.as<float>() + 2 * row * width;
    float* dx = op.dx.as<float>() + 2 * row * width;
    if (op.y) forward_row(op, row, width);
    op.gelu ? backward_row<true>(dy, x, dx, width) : backward_row<false>(dy, x, dx, width);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", swiglu, {"gelu"}),
                              variant("cpu", swiglu_backward, {"y", "gelu"})});
});

}  // namespace
}  // namespace kiln::cpu
