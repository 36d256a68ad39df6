// What DeltaNet's kernels do to one head at one token, in training and in generation.
#pragma once

#include <cmath>
#include "cpu/activation.h"
#include "ops/delta_net.h"

namespace kiln::cpu {

/// The place in its row at which a token's sequence begins. `token` counts through all rows.
inline int64_t start_of(const Tensor& sequence_starts, int64_t token) {
  return sequence_starts ? sequence_starts.as<int32_t>()[token] : 0;
}

/// Scales a head of queries or keys as DeltaConv does, and returns 1 / √(Σ x² + 10⁻⁶).
inline float l2_normalise(float* x, int64_t size, bool is_query) {
  const float inverse = 1 / std::sqrt(dot(x, x, size) + kL2Epsilon);
  const float factor = is_query ? inverse / std::sqrt(static_cast<float>(size)) : inverse;
  for (int64_t i = 0; i < size; ++i) x[i] *= factor;
  return inverse;
}

/// `x` is a token's row of the projection.
template <class TypedOp>
DeltaGates gates_of(const TypedOp& op, const float* x, int64_t head) {
  return {x[op.shape.b_column(head)], x[op.shape.a_column(head)],
          op.a_log.template as<float>()[head], op.dt_bias.template as<float>()[head]};
}

/// One head's query, key and value at one token.
struct DeltaToken {
  const float *q, *k, *v;
};

/// One token of the delta rule, on Sᵀ. `y` may be null.
inline void apply_delta_rule(const DeltaShape& s, const DeltaToken& token, const DeltaGates& gates,
                             float* state, float* y) {
  const float decay = std::exp(gates.g);
  for (int64_t row = 0; row < s.value_size; ++row, state += s.key_size) {
    float stored = 0;
#pragma omp simd reduction(+ : stored)
    for (int64_t i = 0; i < s.key_size; ++i) stored += state[i] * token.k[i];
    const float update = gates.beta * (token.v[row] - decay * stored);
    float read = 0;
#pragma omp simd reduction(+ : read)
    for (int64_t i = 0; i < s.key_size; ++i) {
      state[i] = decay * state[i] + update * token.k[i];
      read += state[i] * token.q[i];
    }
    if (y != nullptr) y[row] = read;
  }
}

inline float rstd_of(const float* x, int64_t size, float epsilon) {
  return 1 / std::sqrt(dot(x, x, size) / static_cast<float>(size) + epsilon);
}

/// GatedNorm for one head. `y` may be `mixed`.
inline void apply_gated_norm(const float* mixed, const float* z, const Tensor& weight,
                             float epsilon, float* y) {
  const int64_t size = weight.size();
  const auto* scales = weight.as<float>();
  const float rstd = rstd_of(mixed, size, epsilon);
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) y[i] = mixed[i] * rstd * scales[i] * activation<false>(z[i]);
}

}  // namespace kiln::cpu
