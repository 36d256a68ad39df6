#include "model/layers/delta_net.h"
#include "core/check.h"
#include "ops/delta_net.h"

namespace kiln {
namespace {

void mix_rows(Ops& op, const DeltaNet& w, const Batch& batch, SavedDeltaNet& s) {
  const Tensor& x = s.projected = batch.sharing.spread(op.executor(), s.projected);
  const Tensor gated = op.like(x, w.shape.value_width());
  s.qkv = op.like(x, w.shape.qkv_width());
  s.mixed = op.like(gated);
  op.run(DeltaConv{x, w.conv.value, batch.sequence_starts, s.qkv, w.shape});
  op.run(
      DeltaRule{s.qkv, x, w.a_log.value, w.dt_bias.value, batch.sequence_starts, s.mixed, w.shape});
  op.run(GatedNorm{s.mixed, x, w.norm.weight.value, gated, w.shape, w.norm.epsilon});
  s.gated = batch.sharing.collect(op.executor(), gated);
}

/// Returns the gradient of `s.projected`, of which each op fills a part.
Tensor mix_rows_backward(Ops& op, const DeltaNet& w, const Tensor& dy, const Batch& batch,
                         const SavedDeltaNet& s) {
  const bool accumulate = op.pass().accumulate;
  const Tensor& x = s.projected;
  Tensor dx = op.like(x);
  const Tensor dmixed = op.like(s.mixed);
  const Tensor dqkv = op.like(s.qkv);
  op.run(GatedNormBackward{batch.sharing.collect_backward(op.executor(), dy), s.mixed, x,
                           w.norm.weight.value, dmixed, dx, w.norm.weight.grad, w.shape,
                           w.norm.epsilon, accumulate});
  op.run(DeltaRuleBackward{dmixed, s.qkv, x, w.a_log.value, w.dt_bias.value, batch.sequence_starts,
                           dqkv, dx, w.a_log.grad, w.dt_bias.grad, w.shape, accumulate});
  op.run(DeltaConvBackward{dqkv, x, w.conv.value, batch.sequence_starts, dx, w.conv.grad, w.shape,
                           accumulate});
  return batch.sharing.spread_backward(op.executor(), dx);
}

}  // namespace

Tensor delta_net(Ops& op, const DeltaNet& w, MatmulInput& x, const Batch& batch,
                 const Tensor& states, SavedDeltaNet& saved) {
  if (states && !batch.state_slots) fail("a recurrent layer's cache needs a slot for each row");
  saved.projected = linear(op, x, w.in);
  if (states) {
    saved.gated = op.like(saved.projected, w.shape.value_width());
    op.run(DeltaStep{saved.projected, w.conv.value, w.a_log.value, w.dt_bias.value,
                     w.norm.weight.value, batch.positions, batch.state_slots, states,
                     saved.gated.plain, w.shape, w.norm.epsilon});
  } else {
    mix_rows(op, w, batch, saved);
  }
  return linear(op, saved.gated, w.out);
}

void delta_net_backward(Ops& op, const DeltaNet& w, MatmulInput& d, const MatmulInput& x,
                        const Batch& batch, const SavedDeltaNet& saved) {
  d = linear_backward(op, d, saved.gated, w.out);
  d = output_grad(op, mix_rows_backward(op, w, d.plain, batch, saved), w.in);
  d = linear_backward(op, d, x, w.in);
}

}  // namespace kiln
