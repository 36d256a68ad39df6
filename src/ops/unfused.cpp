// The plain definition of each fused op, in terms of simpler ones.

#include "ops/executor.h"

namespace kiln {
namespace {

bool linear_gelu(Call& call, const MatmulGelu& op) {
  call.executor().run(Matmul{op.x, op.weight, op.bias, op.pre});
  call.executor().run(Gelu{op.pre, op.y});
  return true;
}

bool linear_gelu_backward(Call& call, const MatmulGeluBackward& op) {
  call.executor().run(MatmulInputGrad{op.dy, op.weight, op.dpre});
  call.executor().run(GeluBackward{op.dpre, op.pre, op.dpre});
  call.executor().run_on_side_stream(BiasGrad{op.dpre, op.dbias, op.accumulate});
  return true;
}

bool head_loss(Call& call, const HeadLoss& op) {
  const Tensor logits = call.scratch({op.x.rows(), op.wte.rows()}, op.x.dtype());
  call.executor().run(Matmul{op.x, op.wte, {}, logits});
  call.executor().run(CrossEntropy{logits, op.targets, op.losses, op.vocab, op.scale});
  call.executor().run(MatmulInputGrad{logits, op.wte, op.dx});
  call.executor().run(MatmulWeightGrad{logits, op.x, op.dwte, op.accumulate});
  return true;
}

bool fp8_linear_gelu(Call& call, const Fp8MatmulGelu& op) {
  const Tensor y = call.scratch(op.pre.shape(), op.pre.dtype());
  call.executor().run(Fp8Matmul{op.product, op.bias, op.pre});
  call.executor().run(Gelu{op.pre, y});
  call.executor().run(Fp8Cast{y, op.cast});
  return true;
}

bool fp8_linear_gelu_backward(Call& call, const Fp8MatmulGeluBackward& op) {
  const Tensor dpre = call.scratch(op.pre.shape(), op.pre.dtype());
  call.executor().run(Fp8Matmul{op.product, {}, dpre});
  call.executor().run(GeluBackward{dpre, op.pre, dpre});
  call.executor().run(BiasGrad{dpre, op.dbias, op.accumulate});
  call.executor().run(Fp8Cast{dpre, op.cast});
  return true;
}

/// Runs the plain op, with scratch for its `Output` if that is not kept, and casts the result.
template <class Fp8Op, auto Output, auto ShapedLike>
bool then_cast(Call& call, const Fp8Op& op) {
  auto plain = op.plain;
  const Tensor& like = plain.*ShapedLike;
  if (!(plain.*Output)) plain.*Output = call.scratch(like.shape(), like.dtype());
  call.executor().run(plain);
  call.executor().run(Fp8Cast{plain.*Output, op.cast});
  return true;
}

bool decode_linear(Call& call, const DecodeMatmul& op) {
  Executor& executor = call.executor();
  if (op.norm_weight) {
    const Shape per_row{op.x.rows()};
    const Tensor normed = call.scratch(op.x.shape(), op.x.dtype());
    executor.run(LayerNorm{op.x, op.branch, op.norm_weight, op.norm_bias, op.sum, normed,
                           call.scratch(per_row), call.scratch(per_row)});
    executor.run(DecodeMatmul{normed, {}, {}, {}, op.weight, op.bias, {}, op.y, op.gelu});
  } else if (op.gelu) {
    executor.run(
        MatmulGelu{op.x, op.weight, op.bias, call.scratch(op.y.shape(), op.y.dtype()), op.y});
  } else {
    executor.run(Matmul{op.x, op.weight, op.bias, op.y});
  }
  return true;
}

bool decode_model(Call& call, const DecodeModel& op) {
  Executor& executor = call.executor();
  const auto activation = [&](int64_t cols) {
    return executor.allocate(op.x.shape().with(-1, cols), op.x.dtype());
  };
  Tensor skip = op.x;
  Tensor branch;
  const auto from_stream = [&](const Affine& norm, const Affine& w, Tensor y, bool gelu = false) {
    const Tensor sum = branch ? activation(skip.cols()) : Tensor();
    executor.run(
        DecodeMatmul{skip, branch, norm.weight, norm.bias, w.weight, w.bias, sum, y, gelu});
    if (sum) skip = sum;
    return y;
  };
  const auto into_stream = [&](const Tensor& x, const Affine& w) {
    branch = activation(skip.cols());
    executor.run(DecodeMatmul{x, {}, {}, {}, w.weight, w.bias, {}, branch});
  };
  auto cache = op.caches.begin();
  for (const Block& w : op.blocks) {
    const Tensor qkv = from_stream(w.ln1, w.qkv, activation(w.qkv.weight.rows()));
    const Tensor attended = activation(skip.cols());
    executor.run(DecodeAttention{qkv, op.positions, *cache++, attended, op.heads});
    into_stream(attended, w.proj);
    into_stream(from_stream(w.ln2, w.up, activation(w.up.weight.rows()), true), w.down);
  }
  from_stream(op.lnf, {op.wte, {}}, op.logits);
  return true;
}

}  // namespace

std::vector<Variant> with_unfused(std::vector<Variant> variants) {
  const auto add = [&](auto function) {
    variants.push_back(variant("unfused", function, Use::kUnfused));
  };
  add(linear_gelu);
  add(linear_gelu_backward);
  add(head_loss);
  add(fp8_linear_gelu);
  add(fp8_linear_gelu_backward);
  add(then_cast<Fp8LayerNorm, &LayerNorm::y, &LayerNorm::x>);
  add(then_cast<Fp8LayerNormBackward, &LayerNormBackward::dx, &LayerNormBackward::x>);
  add(then_cast<Fp8AttentionBackward, &AttentionBackward::dqkv, &AttentionBackward::qkv>);
  add(decode_linear);
  add(decode_model);
  return variants;
}

}  // namespace kiln
