#include "model/block.h"

#include <utility>

namespace kiln {
namespace {

// Dropout sites. Site 0 is the embedding's.
int64_t attention_site(const Block& w) { return 3 * w.layer + 1; }
int64_t proj_site(const Block& w) { return 3 * w.layer + 2; }
int64_t down_site(const Block& w) { return 3 * w.layer + 3; }

/// All of a block but its last matmul, which is all that its backward pass needs.
void forward_to_hidden(Ops& op, const Block& w, const Batch& batch, const Tensor& cache, Residual r,
                       Saved& s) {
  s.n1 = op.add_norm(std::exchange(r, {}), w.norm1);
  s.qkv = op.qk_norm(op.linear(s.n1.y, w.qkv), w);
  s.att = op.attention(s.qkv.y, w, batch, cache, attention_site(w));
  s.n2 = op.add_norm({s.n1.x, op.dropout(op.linear(s.att.y, w.proj), proj_site(w))}, w.norm2);
  s.up = op.linear_activation(s.n2.y, w.up, w.gated);
}

}  // namespace

Residual block_forward(Ops& op, const Block& w, const Batch& batch, const Tensor& cache, Residual r,
                       Saved& s) {
  forward_to_hidden(op, w, batch, cache, std::move(r), s);
  const Tensor branch = op.linear(s.up.y, w.down);
  if (w.gated) s.up.y.plain = {};  // SwiGLU's backward pass forms it again at little cost.
  return {s.n2.x, op.dropout(branch, down_site(w))};
}

Residual block_backward(Ops& op, const Block& w, const Batch& batch, Residual d, Saved s,
                        const BranchSource& source) {
  // `d.branch` travels back through each branch, while `d.skip` waits at its end.
  d.branch = op.activation_linear_backward(d.branch, s.up, w);
  s.up = {};  // This is half of the block's memory, which the rest of its backward pass can use.
  d.branch = op.linear_backward(d.branch, s.n2.y, w.up);
  d = op.add_norm_backward(d, s.n2, w.norm2, {&w.proj, proj_site(w)});
  d.branch = op.linear_backward(d.branch, s.att.y, w.proj);
  d.branch = op.attention_backward(d.branch.plain, s.qkv, s.att, w, batch, attention_site(w));
  d.branch = op.linear_backward(d.branch, s.n1.y, w.qkv);
  return op.add_norm_backward(d, s.n1, w.norm1, source);
}

BranchSource last_branch_of(const Block& w) { return {&w.down, down_site(w)}; }

void drop_activations(Saved& s, Recompute level) {
  if (level >= Recompute::kNorms) s.n1.y = s.n2.y = {};
  if (level >= Recompute::kMlp) s.up = {};
  if (level >= Recompute::kBlock) {
    Tensor input = s.n1.x;
    s = {};
    s.n1.x = std::move(input);
  }
}

void recompute(Ops& op, const Block& w, const Batch& batch, Saved& s) {
  if (!s.qkv.y) forward_to_hidden(op, w, batch, {}, {s.n1.x}, s);
  if (!s.n1.y) s.n1 = op.add_norm({s.n1.x}, w.norm1);
  if (!s.n2.y) s.n2 = op.add_norm({s.n2.x}, w.norm2);
  if (!s.up.pre) s.up = op.linear_activation(s.n2.y, w.up, w.gated);
}

}  // namespace kiln
