#include "model/layers/self_attention.h"

#include "ops/attention.h"
#include "ops/decode.h"
#include "ops/paged_attention.h"
#include "ops/qk_norm.h"
#include "ops/rope.h"

namespace kiln {
namespace {

/// With no window if the rows are too short for it to matter, since more kernels take that.
AttentionShape shape_for(const Tensor& qkv, AttentionShape shape) {
  if (shape.window >= qkv.shape()[1]) shape.window = 0;
  return shape;
}

/// The elements at the end of each head that RoPE leaves alone.
int64_t unturned(const SelfAttention& w) {
  return w.rotary.frequencies ? w.shape.head_size - 2 * w.rotary.frequencies.size() : 0;
}

void rope(Ops& op, const SelfAttention& w, const Tensor& qkv, const Batch& batch,
          bool inverse = false) {
  if (w.rotary.frequencies)
    op.run(Rope{qkv, batch.positions, w.rotary.frequencies, w.shape.without_window(),
                w.rotary.factor, inverse, unturned(w)});
}

void qk_norm(Ops& op, const SelfAttention& w, SavedAttention& s) {
  s.raw_qkv = s.qkv;
  s.qkv = op.like(s.raw_qkv);
  s.rstd = op.allocate({s.qkv.rows(), w.norms_span_heads ? 2 : w.shape.heads + w.shape.kv_heads},
                       DType::kF32);
  op.run(QkNorm{s.raw_qkv, w.q_norm.weight.value, w.k_norm.weight.value, s.qkv, s.rstd,
                w.shape.without_window(), w.q_norm.epsilon, w.norms_span_heads});
}

/// RoPE and then attention, from `s.qkv` to `s.attended`.
void attend(Ops& op, const SelfAttention& w, const Batch& batch, const Tensor& cache,
            SavedAttention& s) {
  const Pass& pass = op.pass();
  const Tensor& qkv = s.qkv;
  s.attended = op.like(qkv, w.shape.query_width());
  const Tensor& y = s.attended.plain;
  const PagedAttention paged{qkv, batch.positions, batch.page_tables, cache, y, w.shape};
  if (pass.one_per_sequence && unturned(w) == 0) {
    op.run(PagedDecodeAttention{paged, w.rotary.frequencies, w.rotary.factor});
    return;
  }
  rope(op, w, qkv, batch);
  if (batch.page_tables) {
    pass.one_per_sequence ? op.run(PagedDecodeAttention{paged}) : op.run(paged);
    return;
  }
  if (pass.decoding) {
    op.run(DecodeAttention{qkv, batch.positions, cache, y, w.shape});
    return;
  }
  if (pass.training)
    s.lse = op.allocate({qkv.shape()[0], w.shape.heads, qkv.shape()[1]}, DType::kF32);
  op.run(Attention{.qkv = qkv,
                   .sequence_starts = batch.sequence_starts,
                   .y = y,
                   .lse = s.lse,
                   .shape = shape_for(qkv, w.shape),
                   .dropout = op.dropout_at(w.dropout_site)});
  if (cache) op.run(FillCache{qkv, cache});
}

/// Back through attention, RoPE and QK-norm. Returns the gradient of the output of `w.qkv`.
MatmulInput attend_backward(Ops& op, const SelfAttention& w, const Tensor& dy, const Batch& batch,
                            const SavedAttention& s) {
  AttentionBackward backward{.dy = dy,
                             .qkv = s.qkv,
                             .sequence_starts = batch.sequence_starts,
                             .y = s.attended.plain,
                             .lse = s.lse,
                             .shape = shape_for(s.qkv, w.shape),
                             .dropout = op.dropout_at(w.dropout_site),
                             .accumulate = op.pass().accumulate};
  // Where attention follows the linear layer directly, it fills that layer's bias gradient and
  // cast.
  const bool follows_linear = !w.rotary.frequencies && !w.q_norm;
  if (follows_linear) backward.dbias = w.qkv.bias.grad;
  if (const Fp8State fp8 = w.qkv.fused_fp8(); follows_linear && op.in_fp8(fp8)) {
    const Fp8Tensor cast = op.allocate_cast(s.qkv.shape(), fp8, Fp8State::kOutputGrad);
    op.run_casting(Fp8AttentionBackward{backward, cast}, cast);
    return {{}, cast};
  }
  backward.dqkv = op.like(s.qkv);
  op.run(backward);
  if (follows_linear) return backward.dqkv;
  rope(op, w, backward.dqkv, batch, true);
  if (!w.q_norm) return output_grad(op, backward.dqkv, w.qkv);
  const Tensor dx = op.like(s.raw_qkv);
  op.run(QkNormBackward{.dy = backward.dqkv,
                        .qkv = s.raw_qkv,
                        .rstd = s.rstd,
                        .q_weight = w.q_norm.weight.value,
                        .k_weight = w.k_norm.weight.value,
                        .dqkv = dx,
                        .dq_weight = w.q_norm.weight.grad,
                        .dk_weight = w.k_norm.weight.grad,
                        .shape = w.shape.without_window(),
                        .accumulate = op.pass().accumulate,
                        .spans_heads = w.norms_span_heads});
  return output_grad(op, dx, w.qkv);
}

}  // namespace

Tensor self_attention(Ops& op, const SelfAttention& w, MatmulInput& x, const Batch& batch,
                      const Tensor& cache, SavedAttention& saved) {
  saved.qkv = linear(op, x, w.qkv);
  if (w.q_norm) qk_norm(op, w, saved);
  attend(op, w, batch, cache, saved);
  return linear(op, saved.attended, w.proj);
}

void self_attention_backward(Ops& op, const SelfAttention& w, MatmulInput& d, const MatmulInput& x,
                             const Batch& batch, const SavedAttention& saved) {
  d = linear_backward(op, d, saved.attended, w.proj);
  d = attend_backward(op, w, d.plain, batch, saved);
  d = linear_backward(op, d, x, w.qkv);
}

}  // namespace kiln
