#include "model/ops.h"

#include "ops/attention.h"
#include "ops/decode.h"
#include "ops/embedding.h"
#include "ops/gelu.h"
#include "ops/matmul.h"
#include "ops/paged_attention.h"
#include "ops/qk_norm.h"
#include "ops/rope.h"

namespace kiln {
namespace {

/// The working precision. The weight may be narrower, so it only tells for an input in FP8.
DType output_dtype(const MatmulInput& x, const Tensor& weight) {
  if (x.deferred_norm) return x.deferred_norm->x.dtype();
  return (x.plain ? x.plain : weight).dtype();
}

}  // namespace

void Ops::run(const Op& op) { trace_ != nullptr ? trace_->push_back(op) : executor_.run(op); }

Tensor Ops::output_for(const MatmulInput& x, int64_t cols, DType dtype) const {
  const Tensor& whichever = x.plain ? x.plain : x.cast.rows;
  return allocate((x.deferred_norm ? x.deferred_norm->x : whichever).shape().with(-1, cols), dtype);
}

DropoutSite Ops::dropout_at(int64_t site, float rate) const {
  constexpr int64_t kSitesPerMicroBatch = int64_t{1} << 32;
  return {rate, pass_.clock, static_cast<uint64_t>(pass_.micro_batch * kSitesPerMicroBatch + site)};
}

AttentionShape Ops::shape_for(const Tensor& qkv, AttentionShape shape) {
  if (shape.window >= qkv.shape()[1]) shape.window = 0;
  return shape;
}

Tensor Ops::embedding(const Batch& batch, const Weights& w) {
  const Tensor& wte = w.wte.value;
  Tensor y = allocate({batch.tokens.rows(), batch.tokens.cols(), wte.cols()}, w.buffers.dtype);
  run(Embedding{batch.tokens, wte, w.wpe.value, y, w.wpe.value ? batch.positions : Tensor()});
  return y;
}

Normed Ops::add_norm(const Residual& r, const Norm& w) {
  const Tensor& branch = r.branch.plain;
  LayerNorm op{.x = r.skip,
               .branch = branch,
               .weight = w.weight.value,
               .bias = w.bias.value,
               .sum = branch ? like(r.skip) : Tensor(),
               .epsilon = w.epsilon,
               .rms = w.rms};
  Normed n{branch ? op.sum : r.skip, {}, {}, {}};
  if (pass_.decoding) {
    n.y.deferred_norm = op;
    return n;
  }
  if (in_fp8(w.fp8)) {
    n.y.cast = allocate_cast(r.skip.shape(), w.fp8, Fp8State::kOutput);
  } else {
    op.y = n.y.plain = like(r.skip);
  }
  if (!w.rms) op.mean = n.mean = allocate({r.skip.rows()}, DType::kF32);
  op.rstd = n.rstd = allocate({r.skip.rows()}, DType::kF32);
  n.y.cast ? run_casting(Fp8LayerNorm{op, n.y.cast}, n.y.cast) : run(op);
  return n;
}

Tensor Ops::decode_linear(const MatmulInput& x, const Linear& w, DType dtype, Then then) {
  const LayerNorm norm = x.deferred_norm.value_or(LayerNorm{.x = x.plain});
  Tensor y = output_for(x, w.weight.value.rows() / (then == Then::kSwiglu ? 2 : 1), dtype);
  run(DecodeMatmul{norm.x,
                   norm.branch,
                   norm.sum,
                   y,
                   {norm.weight, norm.bias, w.weight.value, w.bias.value, norm.epsilon, norm.rms,
                    then == Then::kGelu, then == Then::kSwiglu}});
  return y;
}

Tensor Ops::linear(MatmulInput& x, const Linear& w) {
  if (w.is_lora_base) return lora_linear(x, w);
  const Tensor& weight = w.weight.value;
  if (pass_.decoding) return decode_linear(x, w, output_dtype(x, weight));
  Tensor y = output_for(x, weight.rows(), output_dtype(x, weight));
  in_fp8(w.fp8) ? run(Fp8Matmul{forward_product(x, w), w.bias.value, y})
                : run(Matmul{x.plain, weight, w.bias.value, y});
  return y;
}

Activated Ops::linear_activation(MatmulInput& x, const Linear& w, bool gated) {
  const Tensor& weight = w.weight.value;
  if (pass_.decoding && !w.is_lora_base)
    return {{}, decode_linear(x, w, output_dtype(x, weight), gated ? Then::kSwiglu : Then::kGelu)};
  if (gated) return linear_swiglu(x, w);
  if (w.is_lora_base) {
    const Tensor pre = linear(x, w);
    const Tensor y = like(pre);
    run(Gelu{pre, y});
    return {pre, y};
  }
  const Tensor pre = output_for(x, weight.rows(), output_dtype(x, weight));
  if (in_fp8(w.fp8)) {
    const Fp8Tensor y = allocate_cast(pre.shape(), w.fp8, Fp8State::kOutput);
    run_casting(Fp8MatmulGelu{forward_product(x, w), w.bias.value, pre, y}, y);
    return {pre, {{}, y}};
  }
  const Tensor y = like(pre);
  run(MatmulGelu{x.plain, weight, w.bias.value, pre, y});
  return {pre, y};
}

HeadsNormed Ops::qk_norm(const Tensor& qkv, const Block& w) {
  if (!w.q_norm.weight.value) return {{}, qkv, {}};
  const AttentionShape& s = w.attention;
  HeadsNormed n{qkv, like(qkv), allocate({qkv.rows(), s.heads + s.kv_heads}, DType::kF32)};
  run(QkNorm{qkv, w.q_norm.weight.value, w.k_norm.weight.value, n.y, n.rstd, s.without_window(),
             w.q_norm.epsilon});
  return n;
}

void Ops::rope(const Tensor& qkv, const Block& w, const Batch& batch, bool inverse) {
  if (w.rotary.frequencies)
    run(Rope{qkv, batch.positions, w.rotary.frequencies, w.attention.without_window(),
             w.rotary.factor, inverse});
}

Attended Ops::attention(const Tensor& qkv, const Block& w, const Batch& batch, const Tensor& cache,
                        int64_t dropout_site) {
  const AttentionShape& shape = w.attention;
  Attended a{like(qkv, shape.query_width()), {}};
  const PagedAttention paged{qkv, batch.positions, batch.page_tables, cache, a.y.plain, shape};
  if (pass_.one_per_sequence) {
    run(PagedDecodeAttention{paged, w.rotary.frequencies, w.rotary.factor});
    return a;
  }
  rope(qkv, w, batch);
  if (batch.page_tables) {
    run(paged);
    return a;
  }
  if (pass_.decoding) {
    run(DecodeAttention{qkv, batch.positions, cache, a.y.plain, shape});
    return a;
  }
  if (pass_.training) a.lse = allocate({qkv.shape()[0], shape.heads, qkv.shape()[1]}, DType::kF32);
  run(Attention{.qkv = qkv,
                .sequence_starts = batch.sequence_starts,
                .y = a.y.plain,
                .lse = a.lse,
                .shape = shape_for(qkv, shape),
                .dropout = dropout_at(dropout_site)});
  if (cache) run(FillCache{qkv, cache});
  return a;
}

Tensor Ops::dropout(const Tensor& x, int64_t site) {
  if (pass_.dropout > 0) run(Dropout{x, x, dropout_at(site)});
  return x;
}

Tensor Ops::logits(const MatmulInput& x, const Tensor& head) {
  if (pass_.decoding) return decode_linear(x, {.weight = {head}}, DType::kF32);
  Tensor y = output_for(x, head.rows(), DType::kF32);
  run(Matmul{x.plain, head, {}, y});
  return y;
}

}  // namespace kiln
