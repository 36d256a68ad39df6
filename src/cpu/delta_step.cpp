#include <algorithm>
#include <vector>
#include "cpu/delta_head.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

constexpr int kTaps = DeltaShape::kTaps;

/// Convolves `columns` of a row of x with their `history`, which it moves on by that token.
void convolve(const DeltaStep& op, const float* x, Span columns, float* history, float* y) {
  const int64_t stride = op.shape.head_channels();
  const float* weight = op.conv_weight.as<float>() + columns.first * kTaps;
  for (int64_t i = 0; i < columns.count; ++i, weight += kTaps) {
    const float newest = x[columns.first + i];
    float sum = 0;
    for (int tap = 0; tap + 1 < kTaps; ++tap) {
      float& held = history[tap * stride + i];
      sum += weight[tap] * held;
      held = tap + 2 < kTaps ? history[(tap + 1) * stride + i] : newest;
    }
    y[i] = activation<false>(sum + weight[kTaps - 1] * newest);
  }
}

void step_head(const DeltaStep& op, int64_t row, int64_t head) {
  const DeltaShape& s = op.shape;
  float* state = op.states.as<float>() +
                 (op.slots.as<int32_t>()[row] * s.value_heads + head) * s.state_floats();
  if (op.positions.as<int32_t>()[row] == 0) std::fill_n(state, s.state_floats(), 0.0F);
  float* history = state + s.value_size * s.key_size;
  const float* x = op.x.as<float>() + row * s.width();
  std::vector<float> qkv(s.head_channels());
  float* q = qkv.data();
  float* k = q + s.key_size;
  float* v = k + s.key_size;
  convolve(op, x, {s.query_column(head), s.key_size}, history, q);
  convolve(op, x, {s.key_column(head), s.key_size}, history + s.key_size, k);
  convolve(op, x, {s.value_column(head), s.value_size}, history + 2 * s.key_size, v);
  l2_normalise(q, s.key_size, true);
  l2_normalise(k, s.key_size, false);
  float* y = op.y.as<float>() + row * s.value_width() + head * s.value_size;
  apply_delta_rule(s, {q, k, v}, gates_of(op, x, head), state, y);
  apply_gated_norm(y, x + s.z_column(head), op.norm_weight, op.epsilon, y);
}

bool delta_step(Call& call, const DeltaStep& op) {
  if (call.dry()) return true;
  for_simd_pieces(op.shape.value_heads, 1, [&](int64_t head, int64_t) {
    for (int64_t row = 0; row < op.y.rows(); ++row) step_head(op, row, head);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", delta_step, {"heads", "head_size", "epsilon"})});
});

}  // namespace
}  // namespace kiln::cpu
