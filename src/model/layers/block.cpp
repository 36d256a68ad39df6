#include "model/layers/block.h"

#include <utility>

namespace kiln {
namespace {

/// Adds r's branch to its stream, and returns that stream with the output of the next `branch`.
template <class Branch>
Residual residual(Ops& op, Residual r, const BranchNorms& w, SavedNorms& s, const Branch& branch) {
  s.before = add_norm(op, std::exchange(r, {}), w.before);
  const Tensor y = op.dropout(branch(s.before.y), w.dropout_site);
  if (!w.after) return {s.before.x, y};
  s.after = add_norm_now(op, {y}, w.after);
  return {s.before.x, std::exchange(s.after.y, {})};
}

/// `d.branch` travels back through the branch, which ends in `last`, while `d.skip` waits.
template <class Branch>
Residual residual_backward(Ops& op, Residual d, const BranchNorms& w, const SavedNorms& s,
                           const Linear& last, const BranchSource& source,
                           const Branch& branch_backward) {
  if (w.after)
    d.branch =
        add_norm_backward(op, {{}, d.branch}, s.after, w.after, {&last, w.dropout_site}).branch;
  branch_backward(d.branch, s.before.y);
  return add_norm_backward(op, d, s.before, w.before, source);
}

/// A norm after the branch stands between its last layer and the stream, and deals with that layer.
BranchSource source_of(const BranchNorms& norms, const Linear& last) {
  return norms.after ? BranchSource() : BranchSource{&last, norms.dropout_site};
}

Residual attention_branch(Ops& op, const Block& w, const Batch& batch, const Tensor& cache,
                          Residual r, SavedBlock& s) {
  return residual(op, std::move(r), w.attention_norms, s.attention_norms, [&](MatmulInput& x) {
    return self_attention(op, w.attention, x, batch, cache, s.attention);
  });
}

Residual mlp_branch(Ops& op, const Block& w, Residual r, SavedBlock& s) {
  return residual(op, std::move(r), w.mlp_norms, s.mlp_norms,
                  [&](MatmulInput& x) { return mlp(op, w.mlp, x, s.mlp); });
}

}  // namespace

Residual block_forward(Ops& op, const Block& w, const Batch& batch, const Tensor& cache, Residual r,
                       SavedBlock& s) {
  r = attention_branch(op, w, batch, cache, std::move(r), s);
  return mlp_branch(op, w, std::move(r), s);
}

Residual block_backward(Ops& op, const Block& w, const Batch& batch, Residual d, SavedBlock s,
                        const BranchSource& source) {
  d = residual_backward(
      op, std::move(d), w.mlp_norms, s.mlp_norms, w.mlp.down,
      source_of(w.attention_norms, w.attention.proj),
      [&](MatmulInput& grad, const MatmulInput& x) { mlp_backward(op, w.mlp, grad, x, s.mlp); });
  return residual_backward(op, std::move(d), w.attention_norms, s.attention_norms, w.attention.proj,
                           source, [&](MatmulInput& grad, const MatmulInput& x) {
                             self_attention_backward(op, w.attention, grad, x, batch, s.attention);
                           });
}

BranchSource last_branch_of(const Block& w) { return source_of(w.mlp_norms, w.mlp.down); }

void drop_activations(SavedBlock& s, Recompute level) {
  if (level >= Recompute::kNorms) s.attention_norms.before.y = s.mlp_norms.before.y = {};
  if (level >= Recompute::kMlp) s.mlp = {};
  if (level >= Recompute::kBlock) {
    Tensor input = s.attention_norms.before.x;
    s = {};
    s.attention_norms.before.x = std::move(input);
  }
}

void recompute(Ops& op, const Block& w, const Batch& batch, SavedBlock& s) {
  Normed& first = s.attention_norms.before;
  Normed& second = s.mlp_norms.before;
  if (!s.attention.qkv) {
    Residual r = attention_branch(op, w, batch, {}, {first.x}, s);
    // The MLP's last matmul is needed only by a norm after it.
    if (w.mlp_norms.after) {
      mlp_branch(op, w, std::move(r), s);
    } else {
      second = add_norm(op, r, w.mlp_norms.before);
    }
  }
  if (!first.y) first = add_norm(op, {first.x}, w.attention_norms.before);
  if (!second.y) second = add_norm(op, {second.x}, w.mlp_norms.before);
  if (!s.mlp.pre) s.mlp = mlp_hidden(op, w.mlp, second.y);
}

}  // namespace kiln
