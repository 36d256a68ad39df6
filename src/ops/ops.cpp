#include "ops/ops.h"

#include <algorithm>

namespace kiln {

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
  run(Encoder{tokens, wte, wpe, y, positions});
  return y;
}

Normed Ops::add_norm(const Residual& r, const Affine& w) {
  const Shape per_row{r.skip.rows()};
  Normed n{r.branch ? like(r.skip) : r.skip, like(r.skip), allocate(per_row, DType::kF32),
           allocate(per_row, DType::kF32)};
  run(AddNorm{r.skip, r.branch, w.weight, w.bias, r.branch ? n.x : Tensor(), n.y, n.mean, n.rstd});
  return n;
}

Tensor Ops::linear(const Tensor& x, const Affine& w) {
  Tensor y = like(x, w.weight.rows());
  run(Linear{x, w.weight, w.bias, y});
  return y;
}

Activated Ops::linear_gelu(const Tensor& x, const Affine& w) {
  Activated a{like(x, w.weight.rows()), like(x, w.weight.rows())};
  run(LinearGelu{x, w.weight, w.bias, a.pre, a.y});
  return a;
}

Attended Ops::attention(const Tensor& qkv, int64_t heads, int64_t site) {
  Attended a{like(qkv, qkv.cols() / 3), {}};
  if (pass_.training) a.lse = allocate({qkv.shape()[0], heads, qkv.shape()[1]}, DType::kF32);
  run(Attention{qkv, a.y, a.lse, heads, dropout_at(site)});
  return a;
}

Tensor Ops::dropout(const Tensor& x, int64_t site) {
  if (pass_.dropout > 0) run(Dropout{x, x, dropout_at(site)});
  return x;
}

Tensor Ops::logits(const Tensor& x, const Tensor& wte) {
  Tensor y = allocate(x.shape().with(-1, wte.rows()), DType::kF32);
  run(Linear{x, wte, {}, y});
  return y;
}

void Ops::head_loss(const Tensor& x, const Head& head, const Tensor& targets,
                    const Tensor& losses) {
  // Each fp32 logit counts twice, so that evaluating takes no more memory than training.
  const int64_t chunk = head_chunk_rows(x.rows(), 2 * head.wte.rows());
  for (int64_t first = 0; first < x.rows(); first += chunk) {
    const int64_t count = std::min(chunk, x.rows() - first);
    run(Classifier{logits(x.matrix().slice(first, count), head.wte),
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
  run_aside(SortTokens{tokens, sorted, vocab});
  return sorted;
}

void Ops::encoder_backward(const Tensor& dy, const Tensor& tokens, const Tensor& sorted,
                           const Tensor& dwte, const Tensor& dwpe) {
  run(EncoderBackward{tokens, sorted, dy, dwte, dwpe, pass_.accumulate});
}

Residual Ops::add_norm_backward(const Residual& d, const Normed& saved, const Affine& w,
                                const Affine& grad, const Branch& source) {
  // With no dropout the branch's gradient is the stream's, and its column sums come for free.
  const bool masked = source.dbias && pass_.dropout > 0;
  const Tensor dx = like(saved.x);
  run(AddNormBackward{d.branch, d.skip, saved.x, saved.mean, saved.rstd, w.weight, dx, grad.weight,
                      grad.bias, masked ? Tensor() : source.dbias, pass_.accumulate});
  if (!masked) return {dx, dx};
  const Tensor dbranch = like(dx);
  run(Dropout{dx, dbranch, dropout_at(source.site)});
  run_aside(BiasGrad{dbranch, source.dbias, pass_.accumulate});
  return {dx, dbranch};
}

Tensor Ops::linear_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                            const Tensor& dweight) {
  Tensor dx = like(x);
  run_aside(LinearWeightGrad{dy, x, dweight, pass_.accumulate});
  run(LinearInputGrad{dy, weight, dx});
  return dx;
}

Tensor Ops::gelu_linear_backward(const Tensor& dy, const Activated& saved, const Tensor& weight,
                                 const Tensor& dweight, const Tensor& pre_dbias) {
  Tensor dpre = like(saved.pre);
  run_aside(LinearWeightGrad{dy, saved.y, dweight, pass_.accumulate});
  run(LinearGeluBackward{dy, weight, saved.pre, dpre, pre_dbias, pass_.accumulate});
  return dpre;
}

Tensor Ops::attention_backward(const Tensor& dy, const Tensor& qkv, const Attended& saved,
                               const Tensor& qkv_dbias, int64_t site) {
  Tensor dqkv = like(qkv);
  run(AttentionBackward{dy, qkv, saved.y, saved.lse, dqkv, qkv_dbias, saved.lse.shape()[1],
                        dropout_at(site), pass_.accumulate});
  return dqkv;
}

Ops::Projected Ops::decode_norm_linear(const Residual& r, const Affine& norm, const Affine& w,
                                       Output output) {
  Projected p{r.branch ? like(r.skip) : r.skip,
              allocate(r.skip.shape().with(-1, w.weight.rows()),
                       output == Output::kLogits ? DType::kF32 : r.skip.dtype())};
  run(DecodeLinear{r.skip, r.branch, norm.weight, norm.bias, w.weight, w.bias,
                   r.branch ? p.x : Tensor(), p.y, output == Output::kGelu});
  return p;
}

Tensor Ops::decode_linear(const Tensor& x, const Affine& w) {
  Tensor y = like(x, w.weight.rows());
  run(DecodeLinear{x, {}, {}, {}, w.weight, w.bias, {}, y});
  return y;
}

Tensor Ops::decode_attention(const Tensor& qkv, const Tensor& positions, const Tensor& cache,
                             int64_t heads) {
  Tensor y = like(qkv, qkv.cols() / 3);
  run(DecodeAttention{qkv, positions, cache, y, heads});
  return y;
}

}  // namespace kiln
