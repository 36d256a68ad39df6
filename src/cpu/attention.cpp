#include <omp.h>

#include <cmath>

#include "cpu/blas.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace kiln::cpu {
namespace {

/// Queries at a time. A thread holds this many rows of scores, never all T.
constexpr int64_t kStrip = 64;

/// One head of one row of the batch.
struct Head {
  Head(const Tensor& qkv, int64_t heads, int64_t head_index)
      : index(head_index),
        batch(head_index / heads),
        seq(qkv.shape()[1]),
        channels(qkv.cols() / 3),
        size(channels / heads),
        column(head_index % heads * size),
        scale(1 / std::sqrt(static_cast<float>(size))) {}

  /// This head's (T, size) part of a (B, T, C) tensor, or of the given third of a (B, T, 3C) one.
  [[nodiscard]] Strided of(const Tensor& tensor, int64_t third = 0) const {
    return Strided{tensor.as<float>(), tensor.cols()}.from(batch * seq, third * channels + column);
  }
  [[nodiscard]] int64_t row_index(int64_t t) const { return index * seq + t; }

  int64_t index, batch, seq, channels, size, column;
  float scale;
};

/// Turns the scores of query t into probabilities, and zeroes those of the later keys.
void to_probabilities(float* scores, int64_t t, int64_t keys, float lse) {
  exp_in_place(scores, t + 1, lse, 1);
  std::fill(scores + t + 1, scores + keys, 0.0F);
}

void apply_mask(float* row, const DropoutMask& mask, const Head& head, int64_t t) {
  if (mask.threshold == 0) return;
  for (int64_t key = 0; key <= t; ++key)
    row[key] *= mask.factor(head.row_index(t) * head.seq + key);
}

void forward(const Attention& op, const Head& head, const DropoutMask& mask, Strided scores) {
  for (int64_t first = 0; first < head.seq; first += kStrip) {
    const int64_t rows = std::min(kStrip, head.seq - first);
    const int64_t keys = first + rows;
    multiply({rows, keys, head.size}, head.scale, head.of(op.qkv, 0).from(first, 0),
             head.of(op.qkv, 1).t(), 0, scores);
    for (int64_t t = first; t < keys; ++t) {
      float* row = scores.from(t - first, 0).data;
      const float lse = log_sum_exp(row, t + 1);
      if (op.lse) op.lse.as<float>()[head.row_index(t)] = lse;
      to_probabilities(row, t, keys, lse);
      apply_mask(row, mask, head, t);
    }
    multiply({rows, head.size, keys}, 1, scores, head.of(op.qkv, 2), 0,
             head.of(op.y).from(first, 0));
  }
}

/// dS = P · (dP − Σ dy·y), in place of dP.
KILN_SIMD void softmax_backward(const float* p, float* dp, int64_t count, float dy_dot_y) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) dp[i] = p[i] * (dp[i] - dy_dot_y);
}

void backward(const AttentionBackward& op, const Head& head, const DropoutMask& mask, Strided p) {
  const Strided ds = p.from(kStrip, 0);
  const Strided k = head.of(op.qkv, 1);
  // The last strip sees every key, so going backwards lets it overwrite dK and dV for the rest.
  for (int64_t first = (head.seq - 1) / kStrip * kStrip; first >= 0; first -= kStrip) {
    const int64_t rows = std::min(kStrip, head.seq - first);
    const int64_t keys = first + rows;
    const Strided q = head.of(op.qkv, 0).from(first, 0);
    const Strided dy = head.of(op.dy).from(first, 0);
    multiply({rows, keys, head.size}, head.scale, q, k.t(), 0, p);
    multiply({rows, keys, head.size}, 1, dy, head.of(op.qkv, 2).t(), 0, ds);
    for (int64_t t = first; t < keys; ++t) {
      float* p_row = p.from(t - first, 0).data;
      float* ds_row = ds.from(t - first, 0).data;
      to_probabilities(p_row, t, keys, op.lse.as<float>()[head.row_index(t)]);
      apply_mask(ds_row, mask, head, t);
      softmax_backward(p_row, ds_row, keys,
                       dot(dy.from(t - first, 0).data, head.of(op.y).from(t, 0).data, head.size));
      apply_mask(p_row, mask, head, t);
    }
    const float keep = keys == head.seq ? 0 : 1;
    multiply({rows, head.size, keys}, head.scale, ds, k, 0, head.of(op.dqkv, 0).from(first, 0));
    multiply({keys, head.size, rows}, head.scale, ds.t(), q, keep, head.of(op.dqkv, 1));
    multiply({keys, head.size, rows}, 1, p.t(), dy, keep, head.of(op.dqkv, 2));
  }
}

/// Calls `body` for each head, with `strips` strips of scores that are the calling thread's own.
template <class TypedOp, class Body>
void for_each_head(Call& call, const TypedOp& op, int64_t strips, const Body& body) {
  const int64_t seq = op.qkv.shape()[1];
  const Tensor scores = call.scratch({omp_get_max_threads(), strips * kStrip, seq});
  if (call.dry()) return;
  const DropoutMask mask = op.dropout.mask();
  const Strided all{scores.as<float>(), seq};
  const int64_t count = op.qkv.shape()[0] * op.heads;
#pragma omp parallel for
  for (int64_t index = 0; index < count; ++index) {
    body(op, Head(op.qkv, op.heads, index), mask,
         all.from(omp_get_thread_num() * strips * kStrip, 0));
  }
}

}  // namespace

bool attention(Call& call, const Attention& op) {
  for_each_head(call, op, 1, forward);
  return true;
}

bool attention_backward(Call& call, const AttentionBackward& op) {
  for_each_head(call, op, 2, backward);
  return bias_grad(call, {op.dqkv, op.dbias, op.accumulate});
}

}  // namespace kiln::cpu
