#include "model/layers/block.h"

#include <utility>
#include "ops/scale_add.h"

namespace kiln {
namespace {

/// Adds r's branch to its stream, and returns that stream with the output of the next `branch`.
template <class Branch>
Residual residual(Ops& op, Residual r, const BranchNorms& w, SavedNorms& s, const Branch& branch) {
  s.before = add_norm(op, std::exchange(r, {}), w.before);
  const Tensor y = op.dropout(branch(s.before.y), w.dropout_site);
  if (!w.after) return {s.before.x, y};
  return norm_add(op, y, s.before.x, w.after, w.multiplier, s.after);
}

/// `d.branch` travels back through the branch, which ends in `last`, while `d.skip` waits.
template <class Branch>
Residual residual_backward(Ops& op, Residual d, const BranchNorms& w, const SavedNorms& s,
                           const Linear& last, const BranchSource& source,
                           const Branch& branch_backward) {
  if (w.multiplier) {
    const Tensor dsum = op.like(d.skip);
    op.run(ScaleAdd{.x = d.skip, .y = dsum, .multiplier = w.multiplier});
    d = {dsum};
  }
  if (w.after)
    d.branch =
        add_norm_backward(op, {{}, d.skip}, s.after, w.after, {&last, w.dropout_site}).branch;
  branch_backward(d, s.before.y);
  if (!d.branch) return {};  // Its first layer skips dx.
  return add_norm_backward(op, d, s.before, w.before, source);
}

/// A norm after the branch stands between its last layer and the stream, and deals with that layer.
BranchSource source_of(const BranchNorms& norms, const Linear& last) {
  return norms.after ? BranchSource() : BranchSource{&last, norms.dropout_site};
}

const Linear& last_of_mixer(const Block& w) { return w.delta ? w.delta.out : w.attention.proj; }

Residual mixer_branch(Ops& op, const Block& w, const Batch& batch, const Tensor& cache,
                      SharedTensors& shared, Residual r, SavedBlock& s) {
  return residual(op, std::move(r), w.mixer_norms, s.mixer_norms, [&](MatmulInput& x) {
    return w.delta ? delta_net(op, w.delta, x, batch, cache, s.delta)
                   : self_attention(op, w.attention, x, batch, cache, shared, s.attention);
  });
}

Residual later_branches(Ops& op, const Block& w, const SharedTensors& shared, Residual r,
                        SavedBlock& s) {
  r = residual(op, std::move(r), w.mlp_norms, s.mlp_norms, [&](MatmulInput& x) {
    return w.mixture ? mixture(op, w.mixture, s.mlp_norms.before, s.mixture)
                     : mlp(op, w.mlp, x, s.mlp);
  });
  if (!w.input) return r;
  return residual(op, std::move(r), w.input_norms, s.input_norms, [&](MatmulInput& x) {
    return layer_input(op, w.input, x, shared.layer_inputs, s.input);
  });
}

}  // namespace

Residual block_forward(Ops& op, const Block& w, const Batch& batch, const Tensor& cache,
                       SharedTensors& shared, Residual r, SavedBlock& s) {
  r = mixer_branch(op, w, batch, cache, shared, std::move(r), s);
  return later_branches(op, w, shared, std::move(r), s);
}

Residual block_backward(Ops& op, const Block& w, const Batch& batch, SharedTensors& shared,
                        Residual d, SavedBlock s, const BranchSource& source) {
  if (w.input) {
    d = residual_backward(op, std::move(d), w.input_norms, s.input_norms, w.input.proj,
                          source_of(w.mlp_norms, w.mlp.down),
                          [&](Residual& grad, const MatmulInput& x) {
                            layer_input_backward(op, w.input, grad.branch, x, shared.layer_inputs,
                                                 shared.dlayer_inputs, s.input);
                          });
  }
  d = residual_backward(
      op, std::move(d), w.mlp_norms, s.mlp_norms, w.mlp.down,
      source_of(w.mixer_norms, last_of_mixer(w)), [&](Residual& grad, const MatmulInput& x) {
        w.mixture
            ? mixture_backward(op, w.mixture, grad, s.mlp_norms.before, shared.balance, s.mixture)
            : mlp_backward(op, w.mlp, grad.branch, x, s.mlp);
      });
  return residual_backward(op, std::move(d), w.mixer_norms, s.mixer_norms, last_of_mixer(w), source,
                           [&](Residual& grad, const MatmulInput& x) {
                             w.delta
                                 ? delta_net_backward(op, w.delta, grad.branch, x, batch, s.delta)
                                 : self_attention_backward(op, w.attention, grad.branch, x, batch,
                                                           shared, s.attention);
                           });
}

BranchSource last_branch_of(const Block& w) {
  return w.input ? source_of(w.input_norms, w.input.proj) : source_of(w.mlp_norms, w.mlp.down);
}

void drop_activations(SavedBlock& s, Recompute level) {
  if (level >= Recompute::kNorms) s.mixer_norms.before.y = s.mlp_norms.before.y = {};
  if (level >= Recompute::kMlp) {
    s.mlp = {};
    s.mixture = {};
  }
  if (level < Recompute::kLinear) return;
  const SavedBlock whole = std::exchange(s, {});
  s.mixer_norms.before.x = whole.mixer_norms.before.x;
  if (level == Recompute::kBlock) return;
  s.attention.attended_in_rows = whole.attention.attended_in_rows;
  s.attention.lse = whole.attention.lse;
}

void recompute(Ops& op, const Block& w, const Batch& batch, SharedTensors& shared, SavedBlock& s) {
  Normed& first = s.mixer_norms.before;
  Normed& second = s.mlp_norms.before;
  if (!second.x) {
    Residual r = mixer_branch(op, w, batch, {}, shared, {first.x}, s);
    // The MLP's last matmul is needed only by a norm after it, which a third branch has too.
    if (w.mlp_norms.after) {
      later_branches(op, w, shared, std::move(r), s);
    } else {
      second = add_norm(op, r, w.mlp_norms.before);
    }
  }
  if (!first.y) first = add_norm(op, {first.x}, w.mixer_norms.before);
  if (!second.y) second = add_norm(op, {second.x}, w.mlp_norms.before);
  if (w.mixture && !s.mixture.experts.pre) s.mixture = mixture_hidden(op, w.mixture, second);
  if (!w.mixture && !s.mlp.pre) s.mlp = mlp_hidden(op, w.mlp, second.y);
}

}  // namespace kiln
