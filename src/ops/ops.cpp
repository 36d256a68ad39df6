#include "ops/ops.h"

#include <algorithm>

namespace kiln {
namespace {

Shape shape_of(const MatmulInput& x, int64_t cols) {
  return (x.plain ? x.plain : x.cast.rows).shape().with(-1, cols);
}

}  // namespace

int64_t head_chunk_rows(int64_t rows, int64_t padded_vocab) {
  // 8192 rows of GPT-2's logits: enough to fill a GPU in all three of the head's matmuls.
  constexpr int64_t kMaxLogits = int64_t{8192} * 50304;
  constexpr int64_t kTileRows = 256;
  const int64_t chunks = ceil_div(rows * padded_vocab, kMaxLogits);
  return std::min(rows, round_up(ceil_div(rows, chunks), kTileRows));
}

DropoutSite Ops::dropout_at(int64_t site) const {
  constexpr int64_t kSitesPerMicroBatch = int64_t{1} << 32;
  return {pass_.dropout, pass_.clock,
          static_cast<uint64_t>(pass_.micro_batch * kSitesPerMicroBatch + site)};
}

Tensor Ops::encoder(const Tensor& tokens, const Tensor& wte, const Tensor& wpe,
                    const Tensor& positions) {
  Tensor y = allocate({tokens.rows(), tokens.cols(), wte.cols()}, wte.dtype());
  run(Embedding{tokens, wte, wpe, y, positions});
  return y;
}

Normed Ops::add_norm(const Residual& r, const Affine& w) {
  const Tensor& branch = r.branch.plain;
  const Shape per_row{r.skip.rows()};
  Normed n{
      branch ? like(r.skip) : r.skip,
      in_fp8(w) ? MatmulInput({}, allocate_cast(r.skip.shape(), w, Affine::kOutput)) : like(r.skip),
      allocate(per_row, DType::kF32), allocate(per_row, DType::kF32)};
  const LayerNorm op{r.skip,    branch, w.weight, w.bias, branch ? n.x : Tensor(),
                     n.y.plain, n.mean, n.rstd};
  in_fp8(w) ? run_casting(Fp8LayerNorm{op, n.y.cast}, n.y.cast) : run(op);
  return n;
}

Tensor Ops::linear(MatmulInput& x, const Affine& w) {
  Tensor y = allocate(shape_of(x, w.weight.rows()), w.weight.dtype());
  in_fp8(w) ? run(Fp8Matmul{forward_product(x, w), w.bias, y})
            : run(Matmul{x.plain, w.weight, w.bias, y});
  return y;
}

Activated Ops::linear_gelu(MatmulInput& x, const Affine& w) {
  const Tensor pre = allocate(shape_of(x, w.weight.rows()), w.weight.dtype());
  if (in_fp8(w)) {
    const Fp8Tensor y = allocate_cast(pre.shape(), w, Affine::kOutput);
    run_casting(Fp8MatmulGelu{forward_product(x, w), w.bias, pre, y}, y);
    return {pre, {{}, y}};
  }
  const Tensor y = like(pre);
  run(MatmulGelu{x.plain, w.weight, w.bias, pre, y});
  return {pre, y};
}

Attended Ops::attention(const Tensor& qkv, int64_t heads, int64_t site) {
  Attended a{like(qkv, qkv.cols() / 3), {}};
  if (pass_.training) a.lse = allocate({qkv.shape()[0], heads, qkv.shape()[1]}, DType::kF32);
  run(Attention{qkv, a.y.plain, a.lse, heads, dropout_at(site)});
  return a;
}

Tensor Ops::dropout(const Tensor& x, int64_t site) {
  if (pass_.dropout > 0) run(Dropout{x, x, dropout_at(site)});
  return x;
}

Tensor Ops::logits(const Tensor& x, const Tensor& wte) {
  Tensor y = allocate(x.shape().with(-1, wte.rows()), DType::kF32);
  run(Matmul{x, wte, {}, y});
  return y;
}

void Ops::head_loss(const Tensor& x, const Head& head, const Tensor& targets,
                    const Tensor& losses) {
  // Each fp32 logit counts twice, so that evaluating takes no more memory than training.
  const int64_t chunk = head_chunk_rows(x.rows(), 2 * head.wte.rows());
  for (int64_t first = 0; first < x.rows(); first += chunk) {
    const int64_t count = std::min(chunk, x.rows() - first);
    run(CrossEntropy{logits(x.matrix().slice(first, count), head.wte),
                     targets.flat().slice(first, count), losses.flat().slice(first, count),
                     head.vocab});
  }
}

Tensor Ops::head_loss_backward(const Tensor& x, const Head& head, const Tensor& targets,
                               const Tensor& losses, float scale, const Tensor& dwte) {
  const int64_t chunk = head_chunk_rows(x.rows(), head.wte.rows());
  Tensor dx = like(x);
  // Chunks add up in fp32, so that a bf16 gradient is rounded once however many there are.
  const bool widen = chunk < x.rows() && dwte.dtype() != DType::kF32 && !pass_.accumulate;
  const Tensor total = widen ? allocate(dwte.shape(), DType::kF32) : dwte;
  for (int64_t first = 0; first < x.rows(); first += chunk) {
    const int64_t count = std::min(chunk, x.rows() - first);
    run(HeadLoss{x.matrix().slice(first, count), head.wte, targets.flat().slice(first, count),
                 losses.flat().slice(first, count), dx.matrix().slice(first, count), total,
                 head.vocab, scale, pass_.accumulate || first > 0});
  }
  if (widen) run(Convert{total, dwte});
  return dx;
}

Tensor Ops::sort_tokens(const Tensor& tokens, int64_t vocab) {
  Tensor sorted = allocate({2, tokens.size()}, DType::kI32);
  run_on_side_stream(SortTokens{tokens, sorted, vocab});
  return sorted;
}

void Ops::encoder_backward(const Tensor& dy, const Tensor& tokens, const Tensor& sorted,
                           const Tensor& dwte, const Tensor& dwpe) {
  run(EmbeddingBackward{tokens, sorted, dy, dwte, dwpe, pass_.accumulate});
}

Residual Ops::add_norm_backward(const Residual& d, const Normed& saved, const Affine& w,
                                const Affine& grad, const Branch& source) {
  const Affine& linear = source.grad;
  const Tensor dx = like(saved.x);
  LayerNormBackward op{d.branch.plain,  d.skip, saved.x,     saved.mean, saved.rstd,
                       w.weight,        dx,     grad.weight, grad.bias,  linear.bias,
                       pass_.accumulate};
  // With no dropout the branch's gradient is the stream's, so its sums and cast come for free.
  if (linear.bias && pass_.dropout > 0) {
    op.dx_sum = {};
    run(op);
    const Tensor masked = like(dx);
    run(Dropout{dx, masked, dropout_at(source.site)});
    run_on_side_stream(BiasGrad{masked, linear.bias, pass_.accumulate});
    return {dx, in_fp8(linear) ? MatmulInput({}, quantize(masked, linear, Affine::kOutputGrad))
                               : masked};
  }
  const Fp8Tensor cast =
      in_fp8(linear) ? allocate_cast(dx.shape(), linear, Affine::kOutputGrad) : Fp8Tensor();
  cast ? run_casting(Fp8LayerNormBackward{op, cast}, cast) : run(op);
  return {dx, {dx, cast}};
}

Tensor Ops::linear_backward(const MatmulInput& dy, const MatmulInput& x, const Affine& w,
                            const Affine& grad) {
  Tensor dx = allocate(shape_of(dy, w.weight.cols()), w.weight.dtype());
  if (in_fp8(w)) {
    run(Fp8Matmul{backward_product(dy.cast, x.cast, w, grad), {}, dx});
  } else {
    run_on_side_stream(MatmulWeightGrad{dy.plain, x.plain, grad.weight, pass_.accumulate});
    run(MatmulInputGrad{dy.plain, w.weight, dx});
  }
  return dx;
}

MatmulInput Ops::gelu_linear_backward(const MatmulInput& dy, const Activated& saved,
                                      const Affine& w, const Affine& grad, const Affine& source) {
  if (in_fp8(w)) {
    const Fp8Tensor dpre = allocate_cast(saved.pre.shape(), source, Affine::kOutputGrad);
    run_casting(Fp8MatmulGeluBackward{backward_product(dy.cast, saved.y.cast, w, grad), saved.pre,
                                      source.bias, dpre, pass_.accumulate},
                dpre);
    return {{}, dpre};
  }
  const Tensor dpre = like(saved.pre);
  run_on_side_stream(MatmulWeightGrad{dy.plain, saved.y.plain, grad.weight, pass_.accumulate});
  run(MatmulGeluBackward{dy.plain, w.weight, saved.pre, dpre, source.bias, pass_.accumulate});
  return dpre;
}

MatmulInput Ops::attention_backward(const Tensor& dy, const Tensor& qkv, const Attended& saved,
                                    const Affine& source, int64_t site) {
  MatmulInput dqkv = in_fp8(source)
                         ? MatmulInput({}, allocate_cast(qkv.shape(), source, Affine::kOutputGrad))
                         : like(qkv);
  const AttentionBackward op{dy,
                             qkv,
                             saved.y.plain,
                             saved.lse,
                             dqkv.plain,
                             source.bias,
                             saved.lse.shape()[1],
                             dropout_at(site),
                             pass_.accumulate};
  dqkv.cast ? run_casting(Fp8AttentionBackward{op, dqkv.cast}, dqkv.cast) : run(op);
  return dqkv;
}

}  // namespace kiln
