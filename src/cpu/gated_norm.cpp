#include "cpu/bias_grad.h"
#include "cpu/delta_head.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool gated_norm(Call& call, const GatedNorm& op) {
  if (call.dry()) return true;
  const DeltaShape& s = op.shape;
  for_simd_pieces(op.y.rows(), 1, [&](int64_t token, int64_t) {
    for (int64_t head = 0; head < s.value_heads; ++head) {
      const int64_t at = token * s.value_width() + head * s.value_size;
      apply_gated_norm(op.mixed.as<float>() + at,
                       op.x.as<float>() + token * s.width() + s.z_column(head), op.weight,
                       op.epsilon, op.y.as<float>() + at);
    }
  });
  return true;
}

/// It adds the head's share of the weight's gradient to `dweight`.
void head_backward(const GatedNormBackward& op, int64_t token, int64_t head, float* dweight) {
  const DeltaShape& s = op.shape;
  const int64_t size = s.value_size;
  const int64_t at = token * s.value_width() + head * size;
  const int64_t z_at = token * s.width() + s.z_column(head);
  const float* mixed = op.mixed.as<float>() + at;
  const float* dy = op.dy.as<float>() + at;
  const float* z = op.x.as<float>() + z_at;
  const auto* weight = op.weight.as<float>();
  float* dmixed = op.dmixed.as<float>() + at;
  float* dz = op.dx.as<float>() + z_at;
  const float rstd = rstd_of(mixed, size, op.epsilon);
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) {
    const float dnormed = dy[i] * activation<false>(z[i]);
    dz[i] = dy[i] * mixed[i] * rstd * weight[i] * activation_slope<false>(z[i]);
    dweight[i] += dnormed * mixed[i] * rstd;
    dmixed[i] = dnormed * weight[i];
  }
  const float slope = rstd * rstd * dot(dmixed, mixed, size) / static_cast<float>(size);
  for (int64_t i = 0; i < size; ++i) dmixed[i] = rstd * (dmixed[i] - mixed[i] * slope);
}

bool gated_norm_backward(Call& call, const GatedNormBackward& op) {
  const Tensor by_token = call.scratch({op.dy.rows(), op.shape.value_size});
  if (call.dry()) return true;
  for_simd_pieces(op.dy.rows(), 1, [&](int64_t token, int64_t) {
    float* dweight = by_token.as<float>() + token * by_token.cols();
    std::fill_n(dweight, by_token.cols(), 0.0F);
    for (int64_t head = 0; head < op.shape.value_heads; ++head)
      head_backward(op, token, head, dweight);
  });
  sum_columns({by_token, op.dweight, op.accumulate});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", gated_norm, {"heads", "head_size", "epsilon"}),
                  variant("cpu", gated_norm_backward,
                          {"heads", "head_size", "epsilon", "no dweight", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cpu
