#include "model/layers/self_attention.h"

#include "ops/add_columns.h"
#include "ops/attention.h"
#include "ops/decode.h"
#include "ops/gate.h"
#include "ops/paged_attention.h"
#include "ops/qk_norm.h"
#include "ops/rope.h"
#include "ops/sinks.h"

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

/// A norm on each head turns the head too, so that RoPE takes no pass of its own.
bool norm_turns(const SelfAttention& w) { return w.q_norm && !w.norms_span_heads; }

/// Whether decoding's attention applies the norms and RoPE itself.
bool attention_prepares(const Ops& op, const SelfAttention& w) {
  const bool norms_fit = w.rotary.frequencies && w.layout == QkvLayout() && !w.lends_kv;
  return op.pass().one_per_sequence && unturned(w) == 0 && (!norm_turns(w) || norms_fit);
}

Rotation rotation_in_norm(const SelfAttention& w, const Batch& batch) {
  if (!norm_turns(w) || !w.rotary.frequencies) return {};
  return {batch.positions, w.rotary.frequencies, w.rotary.factor};
}

void rope(Ops& op, const SelfAttention& w, const Tensor& qkv, const Batch& batch,
          bool inverse = false) {
  if (w.rotary.frequencies && !norm_turns(w))
    op.run(Rope{qkv, batch.positions, w.rotary.frequencies, w.shape.without_window(),
                w.rotary.factor, inverse, unturned(w)});
}

void qk_norm(Ops& op, const SelfAttention& w, const Batch& batch, SharedTensors& shared,
             SavedAttention& s) {
  s.raw_qkv = s.qkv;
  s.qkv = op.like(s.raw_qkv, w.shape.qkv_width());
  s.rstd = op.allocate({s.qkv.rows(), w.norms_span_heads ? 2 : w.layout.normed_heads(w.shape)},
                       DType::kF32);
  op.run(QkNorm{s.raw_qkv, w.q_norm.weight.value, w.k_norm.weight.value, s.qkv, s.rstd,
                w.shape.without_window(), w.q_norm.epsilon, w.norms_span_heads,
                rotation_in_norm(w, batch), w.layout,
                w.layout.shared_kv ? shared.qkv.at(w.kv_layer) : Tensor()});
  if (w.lends_kv) shared.qkv[w.kv_layer] = s.qkv;
}

/// Each query head of `raw_qkv` is followed by its gates.
Columns gate_columns(const SelfAttention& w) {
  return {w.shape.head_size, w.shape.head_size, 2 * w.shape.head_size};
}

/// From `s.qkv` to `s.attended_in_rows` and `s.lse`.
void run_attention(Ops& op, const SelfAttention& w, const Batch& batch, SavedAttention& s) {
  const Tensor& qkv = s.qkv;
  const Tensor& y = s.attended_in_rows = op.like(qkv, w.shape.query_width());
  if (op.pass().training || w.sinks.value)
    s.lse = op.allocate({qkv.shape()[0], w.shape.heads, qkv.shape()[1]}, DType::kF32);
  op.run(Attention{.qkv = qkv,
                   .sequence_starts = batch.sequence_starts,
                   .y = y,
                   .lse = s.lse,
                   .shape = shape_for(qkv, w.shape),
                   .dropout = op.dropout_at(w.dropout_site)});
  if (w.sinks.value) op.run(AddSinks{w.sinks.value, y, s.lse});
}

/// Attention within the batch's rows, from `s.qkv` to `s.attended`.
void attend_in_rows(Ops& op, const SelfAttention& w, const Batch& batch, const Tensor& cache,
                    SavedAttention& s) {
  s.qkv = batch.sharing.spread(op.executor(), s.qkv);
  if (!s.attended_in_rows) run_attention(op, w, batch, s);  // Recomputation may have kept it.
  if (cache && !w.layout.shared_kv) op.run(FillCache{s.qkv, cache});
  s.attended = batch.sharing.collect(op.executor(), s.attended_in_rows);
}

/// RoPE and then attention, from `s.qkv` to `s.attended`.
void attend(Ops& op, const SelfAttention& w, const Batch& batch, const Tensor& cache,
            SavedAttention& s) {
  const Pass& pass = op.pass();
  const Tensor& qkv = s.qkv;
  if (!batch.page_tables && !pass.decoding) {
    rope(op, w, qkv, batch);
    attend_in_rows(op, w, batch, cache, s);
    return;
  }
  const Tensor& y = s.attended = op.like(qkv, w.shape.query_width());
  const PagedAttention paged{qkv, batch.positions, batch.page_tables, cache,
                             y,   w.shape,         w.sinks.value};
  if (attention_prepares(op, w)) {
    const PagedDecodeAttention plain{paged, w.rotary.frequencies, w.rotary.factor};
    op.run(norm_turns(w)
               ? PagedDecodeAttention{paged, plain.frequencies, plain.factor, w.q_norm.weight.value,
                                      w.k_norm.weight.value, w.q_norm.epsilon}
               : plain);
    return;
  }
  rope(op, w, qkv, batch);
  if (batch.page_tables) {
    pass.one_per_sequence ? op.run(PagedDecodeAttention{paged}) : op.run(paged);
    return;
  }
  op.run(DecodeAttention{qkv, batch.positions, cache, y, w.shape, w.sinks.value});
}

AttentionBackward attention_backward_of(Ops& op, const SelfAttention& w, const Tensor& dy,
                                        const Batch& batch, const SavedAttention& s) {
  return {.dy = dy,
          .qkv = s.qkv,
          .sequence_starts = batch.sequence_starts,
          .y = s.attended_in_rows,
          .lse = s.lse,
          .shape = shape_for(s.qkv, w.shape),
          .dropout = op.dropout_at(w.dropout_site),
          .accumulate = op.pass().accumulate};
}

/// Where attention follows the linear layer directly, it fills that layer's bias gradient and cast.
MatmulInput bare_attention_backward(Ops& op, const SelfAttention& w, AttentionBackward backward) {
  backward.dbias = w.qkv.bias.grad;
  if (const Fp8State fp8 = w.qkv.fused_fp8(); op.in_fp8(fp8)) {
    const Fp8Tensor cast = op.allocate_cast(backward.qkv.shape(), fp8, Fp8State::kOutputGrad);
    op.run_casting(Fp8AttentionBackward{backward, cast}, cast);
    return {{}, cast};
  }
  backward.dqkv = op.like(backward.qkv);
  op.run(backward);
  return backward.dqkv;
}

/// A layer that borrows keys and values hands their gradient on, and their lender collects it.
void share_kv_grad(Ops& op, const SelfAttention& w, const Tensor& dqkv, SharedTensors& shared) {
  const int64_t width = 2 * w.shape.kv_width();
  if (w.layout.shared_kv) {
    Tensor& sum = shared.dkv[w.kv_layer];
    if (!sum)
      op.executor().fill_bytes(sum = op.allocate(dqkv.shape().with(-1, width), DType::kF32), 0);
    op.run(AddColumns{dqkv, sum, width});
  } else if (w.lends_kv) {
    if (const auto sum = shared.dkv.extract(w.kv_layer))
      op.run(AddColumns{sum.mapped(), dqkv, width});
  }
}

/// Back through the gate, attention, RoPE and QK-norm. Returns the gradient of the output of
/// `w.qkv`.
MatmulInput attend_backward(Ops& op, const SelfAttention& w, const Tensor& dy, const Batch& batch,
                            SharedTensors& shared, const SavedAttention& s) {
  AttentionBackward backward = attention_backward_of(op, w, dy, batch, s);
  if (!w.rotary.frequencies && !w.q_norm && !batch.sharing)
    return bare_attention_backward(op, w, backward);
  Tensor dx;
  if (w.layout.gated) {
    dx = op.like(s.raw_qkv);
    backward.dy = op.like(dy);
    op.run(GateBackward{dy, s.raw_qkv, s.attended, dx, backward.dy, gate_columns(w)});
  }
  backward.dy = batch.sharing.collect_backward(op.executor(), backward.dy);
  if (w.sinks.grad)
    op.run(SinksBackward{backward.dy, backward.y, s.lse, w.sinks.value, w.sinks.grad,
                         op.pass().accumulate});
  backward.dqkv = op.like(s.qkv);
  op.run(backward);
  backward.dqkv = batch.sharing.spread_backward(op.executor(), backward.dqkv);
  share_kv_grad(op, w, backward.dqkv, shared);
  rope(op, w, backward.dqkv, batch, true);
  if (!w.q_norm) return output_grad(op, backward.dqkv, w.qkv);
  // In place, the values' gradient needs no copying.
  if (w.layout == QkvLayout() && norm_turns(w) && !w.q_norm.weight.grad && !w.k_norm.weight.grad)
    dx = backward.dqkv;
  if (!dx) dx = op.like(s.raw_qkv);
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
                        .spans_heads = w.norms_span_heads,
                        .rope = rotation_in_norm(w, batch),
                        .layout = w.layout});
  return output_grad(op, dx, w.qkv);
}

}  // namespace

Tensor self_attention(Ops& op, const SelfAttention& w, MatmulInput& x, const Batch& batch,
                      const Tensor& cache, SharedTensors& shared, SavedAttention& saved) {
  saved.qkv = linear(op, x, w.qkv);
  if (w.q_norm && !(norm_turns(w) && attention_prepares(op, w)))
    qk_norm(op, w, batch, shared, saved);
  attend(op, w, batch, cache, saved);
  saved.gated = w.layout.gated ? op.like(saved.attended) : saved.attended;
  if (w.layout.gated)
    op.run(Gate{saved.raw_qkv, saved.attended, saved.gated.plain, gate_columns(w)});
  return linear(op, saved.gated, w.proj);
}

void self_attention_backward(Ops& op, const SelfAttention& w, MatmulInput& d, const MatmulInput& x,
                             const Batch& batch, SharedTensors& shared,
                             const SavedAttention& saved) {
  d = linear_backward(op, d, saved.gated, w.proj);
  d = attend_backward(op, w, d.plain, batch, shared, saved);
  d = linear_backward(op, d, x, w.qkv);
}

}  // namespace kiln
