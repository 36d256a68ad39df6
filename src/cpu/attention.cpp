#include <omp.h>

#include <cmath>

#include "cpu/bias_grad.h"
#include "cpu/blas.h"
#include "cpu/simd.h"
#include "ops/attention.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// Queries at a time. A thread holds this many rows of scores, never all T.
constexpr int64_t kStrip = 64;

/// One query head of one row of the batch.
struct Head {
  template <class TypedOp>
  Head(const TypedOp& op, int64_t head_index)
      : shape(op.shape),
        index(head_index),
        batch(head_index / shape.heads),
        own(head_index % shape.heads),
        seq(op.qkv.shape()[1]),
        size(shape.head_size),
        starts(op.sequence_starts ? op.sequence_starts.template as<int32_t>() + batch * seq
                                  : nullptr),
        scale(1 / std::sqrt(static_cast<float>(size))) {}

  // This head's (T, size) parts of qkv or its gradient. y and dy are laid out like the queries.
  [[nodiscard]] Strided queries(const Tensor& t) const { return part(t, shape.query_column(own)); }
  [[nodiscard]] Strided keys(const Tensor& t) const { return part(t, shape.key_column(own)); }
  [[nodiscard]] Strided values(const Tensor& t) const { return part(t, shape.value_column(own)); }
  [[nodiscard]] Strided part(const Tensor& tensor, int64_t column) const {
    return Strided{tensor.as<float>(), tensor.cols()}.from(batch * seq, column);
  }

  [[nodiscard]] int64_t row_index(int64_t t) const { return index * seq + t; }
  [[nodiscard]] int64_t first_key(int64_t t) const {
    return shape.first_key(t, starts != nullptr ? starts[t] : 0);
  }
  /// The keys that any of these queries sees.
  [[nodiscard]] Span keys_of(Span strip) const {
    return {first_key(strip.first), strip.end() - first_key(strip.first)};
  }

  AttentionShape shape;
  int64_t index, batch, own, seq, size;
  const int32_t* starts;
  float scale;
};

/// Turns the scores of query t into probabilities, and zeroes those of the other `keys`.
void to_probabilities(float* scores, const Head& head, int64_t t, Span keys, float lse) {
  const int64_t first = head.first_key(t);
  std::fill(scores + keys.first, scores + first, 0.0F);
  exp_in_place(scores + first, t + 1 - first, lse, 1);
  std::fill(scores + t + 1, scores + keys.end(), 0.0F);
}

void apply_mask(float* row, const DropoutMask& mask, const Head& head, int64_t t) {
  if (mask.threshold == 0) return;
  for (int64_t key = head.first_key(t); key <= t; ++key)
    row[key] *= mask.factor(head.row_index(t) * head.seq + key);
}

void forward(const Attention& op, const Head& head, const DropoutMask& mask, Strided scores) {
  for (int64_t first = 0; first < head.seq; first += kStrip) {
    const Span strip{first, std::min(kStrip, head.seq - first)};
    const Span keys = head.keys_of(strip);
    multiply({strip.count, keys.count, head.size}, head.scale, head.queries(op.qkv).from(first, 0),
             head.keys(op.qkv).from(keys.first, 0).t(), 0, scores.from(0, keys.first));
    for (int64_t t = first; t < strip.end(); ++t) {
      float* row = scores.from(t - first, 0).data;
      const float lse = log_sum_exp(row + head.first_key(t), t + 1 - head.first_key(t));
      if (op.lse) op.lse.as<float>()[head.row_index(t)] = lse;
      to_probabilities(row, head, t, keys, lse);
      apply_mask(row, mask, head, t);
    }
    multiply({strip.count, head.size, keys.count}, 1, scores.from(0, keys.first),
             head.values(op.qkv).from(keys.first, 0), 0, head.queries(op.y).from(first, 0));
  }
}

/// dS = P · (dP − Σ dy·y), in place of dP.
void softmax_backward(const float* p, float* dp, int64_t count, float dy_dot_y) {
  with_simd([=] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) dp[i] = p[i] * (dp[i] - dy_dot_y);
  });
}

void backward(const AttentionBackward& op, const Head& head, const DropoutMask& mask, Strided p) {
  const Strided ds = p.from(kStrip, 0);
  // The first query head of a group clears dK and dV, and then all of them add to those.
  for (int64_t t = 0; t < head.seq && head.own % head.shape.group() == 0; ++t) {
    std::fill_n(head.keys(op.dqkv).from(t, 0).data, head.size, 0.0F);
    std::fill_n(head.values(op.dqkv).from(t, 0).data, head.size, 0.0F);
  }
  for (int64_t first = (head.seq - 1) / kStrip * kStrip; first >= 0; first -= kStrip) {
    const Span strip{first, std::min(kStrip, head.seq - first)};
    const Span keys = head.keys_of(strip);
    const Strided q = head.queries(op.qkv).from(first, 0);
    const Strided k = head.keys(op.qkv).from(keys.first, 0);
    const Strided dy = head.queries(op.dy).from(first, 0);
    const Strided seen_p = p.from(0, keys.first);
    const Strided seen_ds = ds.from(0, keys.first);
    multiply({strip.count, keys.count, head.size}, head.scale, q, k.t(), 0, seen_p);
    multiply({strip.count, keys.count, head.size}, 1, dy,
             head.values(op.qkv).from(keys.first, 0).t(), 0, seen_ds);
    for (int64_t t = first; t < strip.end(); ++t) {
      float* p_row = p.from(t - first, 0).data;
      float* ds_row = ds.from(t - first, 0).data;
      to_probabilities(p_row, head, t, keys, op.lse.as<float>()[head.row_index(t)]);
      apply_mask(ds_row, mask, head, t);
      softmax_backward(
          p_row + keys.first, ds_row + keys.first, keys.count,
          dot(dy.from(t - first, 0).data, head.queries(op.y).from(t, 0).data, head.size));
      apply_mask(p_row, mask, head, t);
    }
    const Extents by_key{keys.count, head.size, strip.count};
    multiply({strip.count, head.size, keys.count}, head.scale, seen_ds, k, 0,
             head.queries(op.dqkv).from(first, 0));
    multiply(by_key, head.scale, seen_ds.t(), q, 1, head.keys(op.dqkv).from(keys.first, 0));
    multiply(by_key, 1, seen_p.t(), dy, 1, head.values(op.dqkv).from(keys.first, 0));
  }
}

/// Calls `body` for each head, with `strips` strips of scores that are the calling thread's own. A
/// thread takes `together` heads at a time, in order.
template <class TypedOp, class Body>
void for_each_head(Call& call, const TypedOp& op, int64_t strips, int64_t together,
                   const Body& body) {
  const int64_t seq = op.qkv.shape()[1];
  const Tensor scores = call.scratch({omp_get_max_threads(), strips * kStrip, seq});
  if (call.dry()) return;
  const DropoutMask mask = op.dropout.mask();
  const Strided all{scores.as<float>(), seq};
  const int64_t count = op.qkv.shape()[0] * op.shape.heads;
#pragma omp parallel for
  for (int64_t first = 0; first < count; first += together) {
    for (int64_t index = first; index < first + together; ++index)
      body(op, Head(op, index), mask, all.from(omp_get_thread_num() * strips * kStrip, 0));
  }
}

bool attention(Call& call, const Attention& op) {
  for_each_head(call, op, 1, 1, forward);
  return true;
}

bool attention_backward(Call& call, const AttentionBackward& op) {
  for_each_head(call, op, 2, op.shape.group(), backward);
  if (!call.dry()) sum_columns({op.dqkv, op.dbias, op.accumulate});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", attention,
                                      {"heads", "kv_heads", "head_size", "window",
                                       "sequence_starts", "dropout", "no lse"}),
                              variant("cpu", attention_backward,
                                      {"heads", "kv_heads", "head_size", "window",
                                       "sequence_starts", "dropout", "no dbias", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cpu
