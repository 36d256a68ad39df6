#include "model/block.h"

#include <utility>

namespace kiln {
namespace {

/// Everything in a block that its backward pass needs.
void forward_to_hidden(Ops& op, const Block& w, BlockPlace at, Residual r, Saved& s) {
  s.n1 = op.add_norm(std::exchange(r, {}), w.ln1);
  s.qkv = op.linear(s.n1.y, w.qkv);
  s.att = op.attention(s.qkv, at.heads, at.attention_site());
  s.n2 = op.add_norm({s.n1.x, op.dropout(op.linear(s.att.y, w.proj), at.proj_site())}, w.ln2);
  s.up = op.linear_gelu(s.n2.y, w.up);
}

}  // namespace

Residual block_forward(Ops& op, const Block& w, BlockPlace at, Residual r, Saved& s) {
  forward_to_hidden(op, w, at, std::move(r), s);
  return {s.n2.x, op.dropout(op.linear(s.up.y, w.down), at.down_site())};
}

Residual block_backward(Ops& op, const Block& w, const Block& grad, BlockPlace at, Residual d,
                        Saved s, const Ops::Branch& source) {
  // `d.branch` travels back through each branch, while `d.skip` waits at its end.
  d.branch = op.gelu_linear_backward(d.branch, s.up, w.down, grad.down, grad.up);
  s.up = {};  // Half of the block's memory, which the rest of its backward pass can use.
  d.branch = op.linear_backward(d.branch, s.n2.y, w.up, grad.up);
  d = op.add_norm_backward(d, s.n2, w.ln2, grad.ln2, {grad.proj, at.proj_site()});
  d.branch = op.linear_backward(d.branch, s.att.y, w.proj, grad.proj);
  d.branch = op.attention_backward(d.branch.plain, s.qkv, s.att, grad.qkv, at.attention_site());
  d.branch = op.linear_backward(d.branch, s.n1.y, w.qkv, grad.qkv);
  return op.add_norm_backward(d, s.n1, w.ln1, grad.ln1, source);
}

void forget(Saved& s, Recompute level) {
  if (level >= Recompute::kNorms) s.n1.y = s.n2.y = {};
  if (level >= Recompute::kMlp) s.up = {};
  if (level >= Recompute::kBlock) {
    Tensor input = s.n1.x;
    s = {};
    s.n1.x = std::move(input);
  }
}

void recall(Ops& op, const Block& w, BlockPlace at, Saved& s) {
  if (!s.qkv) forward_to_hidden(op, w, at, {s.n1.x}, s);
  if (!s.n1.y) s.n1 = op.add_norm({s.n1.x}, w.ln1);
  if (!s.n2.y) s.n2 = op.add_norm({s.n2.x}, w.ln2);
  if (!s.up.y) s.up = op.linear_gelu(s.n2.y, w.up);
}

}  // namespace kiln
