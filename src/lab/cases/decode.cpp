#include "ops/decode.h"
#include <cmath>
#include "core/host_tensor.h"
#include "lab/cases/maker.h"
#include "ops/sample.h"

namespace kiln::lab {
namespace {

// When decoding, B rows have one token each, near the end of T.

using enum Projection;

DecodeLayer layer_of(Maker& m, Projection which) {
  return {
      .weight = m.matrix(which), .bias = m.normal({m.outputs(which)}, 0.2F), .gelu = which == kUp};
}

DecodeLayer head_of(Maker& m) { return {.weight = m.matrix(m.padded_vocab(), m.s.channels)}; }

DecodeLayer with_norm(Maker& m, DecodeLayer layer, bool rms = false) {
  layer.norm_weight = m.norm_weight(m.s.channels);
  if (!rms) layer.norm_bias = m.normal({m.s.channels}, 0.2F, 0, DType::kF32);
  layer.epsilon = 0.25F;
  layer.rms = rms;
  return layer;
}

DecodeMatmul matmul_of(Maker& m, const DecodeLayer& layer, bool with_branch) {
  const Shape input{m.s.batch, 1, layer.weight.cols()};
  return {.x = layer.norm_weight ? m.normal(input, 2, 1) : m.normal(input),
          .branch = with_branch ? m.normal(input) : Tensor(),
          .sum = with_branch ? m.blank(input) : Tensor(),
          .y = m.blank(input.with(-1, layer.weight.rows()), layer.bias ? m.s.dtype : DType::kF32),
          .layer = layer};
}

template <Projection Which>
DecodeMatmul plain(Maker& m) {
  return matmul_of(m, layer_of(m, Which), false);
}

template <Projection Which, bool WithBranch, bool Rms = false>
DecodeMatmul normed(Maker& m) {
  return matmul_of(m, with_norm(m, layer_of(m, Which), Rms), WithBranch);
}

template <bool WithNorm, bool IsGelu = false>
DecodeMatmul gated(Maker& m) {
  const DecodeLayer layer{
      .weight = m.matrix(2 * m.s.mlp, m.s.channels), .gelu = IsGelu, .gated = true};
  DecodeMatmul op = matmul_of(m, WithNorm ? with_norm(m, layer, true) : layer, WithNorm);
  op.y = m.blank(op.x.shape().with(-1, m.s.mlp));
  return op;
}

DecodeMatmul after_normed_branch(Maker& m) {
  DecodeMatmul op = gated<true, true>(m);
  op.branch_norm = {m.norm_weight(m.s.channels), m.normal({1}, 0.1F, 0.7F, DType::kF32), 0.5F};
  return op;
}

/// The factors are the second of three layers' inputs.
template <bool Normed>
DecodeMatmul layer_input(Maker& m) {
  const int64_t size = m.s.head_size;
  DecodeMatmul op = matmul_of(m, {.weight = m.matrix(size, m.s.channels), .gelu = true}, Normed);
  op.y = m.blank(op.y.shape());
  if (Normed) op.branch_norm = {m.norm_weight(m.s.channels), {}, 0.5F};
  op.factors = m.normal(op.y.shape().with(-1, 3 * size));
  op.first_factor = size;
  return op;
}

/// Three parts of the outputs, of which the middle one has no adapter.
DecodeMatmul with_adapter(Maker& m, DecodeMatmul op, int64_t rank) {
  const int64_t third = op.outputs() / 3;
  const BlockRows places{{{0, third}, {2 * third, op.outputs() - 2 * third}}, 2};
  op.adapter = {m.matrix(2 * rank, op.x.cols()), m.matrix(op.outputs() - third, rank), places,
                0.75F};
  return op;
}

template <DecodeMatmul (*Make)(Maker&), int64_t Rank>
DecodeMatmul adapted(Maker& m) {
  return with_adapter(m, Make(m), Rank);
}

template <DecodeMatmul (*Make)(Maker&)>
DecodeMatmul with_mixed_adapters(Maker& m) {
  constexpr int64_t kWidth = 80;
  DecodeMatmul op = Make(m);
  op.adapter = {.a = m.matrix(kWidth, op.x.cols()),
                .b = m.matrix(op.outputs(), kWidth),
                .adapters = m.integers({m.s.batch}, 0, 2),
                .owners = m.integers({kWidth}, 1, 2)};
  return op;
}

/// The scales give the outputs a deviation of about 1. A weight that is no whole blocks stays.
template <DecodeMatmul (*Make)(Maker&), Quantization Format>
DecodeMatmul quantized(Maker& m) {
  DecodeMatmul op = Make(m);
  if (op.layer.weight.size() % kQuantizationBlock != 0) return op;
  const float usual_level = Format == Quantization::kInt4 ? 5 : 0.5F;
  const float usual_code = Format == Quantization::kFp8 ? 100 : usual_level;
  op.quantized = m.quantized(std::exchange(op.layer.weight, {}).size(), Format,
                             1 / (usual_code * std::sqrt(static_cast<float>(op.x.cols()))));
  return op;
}

DecodeMatmul head(Maker& m) { return matmul_of(m, with_norm(m, head_of(m)), true); }

Tensor cache_for(Maker& m, int64_t rows, int64_t capacity, const AttentionShape& shape) {
  return m.normal({rows, capacity, 2 * shape.kv_width()});
}

template <bool OnePrompt>
FillCache fill_cache(Maker& m) {
  const AttentionShape shape = OnePrompt ? m.attention() : m.grouped_attention();
  return {m.normal({OnePrompt ? 1 : m.s.batch, m.s.seq, shape.qkv_width()}),
          cache_for(m, m.s.batch, m.s.seq + 1, shape)};
}

template <bool GroupedWithWindow>
DecodeAttention attention(Maker& m) {
  const CaseShape& s = m.s;
  AttentionShape shape = GroupedWithWindow ? m.grouped_attention() : m.attention();
  if (GroupedWithWindow) shape.window = s.seq / 3 + 1;
  return {m.normal({s.batch, 1, shape.qkv_width()}), m.counts(s.batch, s.seq - 1),
          cache_for(m, s.batch, s.seq, shape), m.blank({s.batch, 1, shape.query_width()}), shape};
}

DecodeAttention attention_with_sinks(Maker& m) {
  DecodeAttention op = attention<true>(m);
  op.sinks = m.normal({op.shape.heads}, 2, 1, DType::kF32);
  return op;
}

/// Each layer's cache has so many `rows`, of `capacity` tokens.
DecodeModel model_at(Maker& m, const Tensor& positions, int64_t rows, int64_t capacity) {
  DecodeModel op{m.normal({positions.size(), 1, m.s.channels}, 1, 0.5F), positions,
                 m.blank({positions.size(), 1, m.padded_vocab()}, DType::kF32)};
  for (int64_t layer = 0; layer < std::max<int64_t>(m.s.layers, 2); ++layer) {
    op.stages.push_back({with_norm(m, layer_of(m, kQkv)),
                         cache_for(m, rows, capacity, m.attention()), m.attention()});
    op.stages.push_back({layer_of(m, kProj)});
    op.stages.push_back({with_norm(m, layer_of(m, kUp))});
    op.stages.push_back({layer_of(m, kDown)});
  }
  op.stages.push_back({with_norm(m, head_of(m))});
  return op;
}

template <bool OneRow>
DecodeModel model(Maker& m) {
  const int64_t rows = OneRow ? 1 : m.s.batch;
  return model_at(m, m.counts(rows, m.s.seq - 1), rows, m.s.seq);
}

DecodeModel paged_model(Maker& m) {
  const PagedRows rows = m.paged_rows(1);
  DecodeModel op = model_at(m, rows.positions, rows.pages, PagedRows::kPageSize);
  op.page_tables = rows.tables;
  return op;
}

template <bool Greedy>
Sample sample(Maker& m) {
  constexpr int64_t kRing = 3;
  const CaseShape& s = m.s;
  const Tensor settings = host_tensor({s.batch, kSamplingFloats});
  std::fill_n(static_cast<RowSampling*>(settings.data()), s.batch,
              RowSampling::of(Greedy ? Sampling{0} : Sampling{1.5F, 50, 0.9F}));
  return {.logits = m.normal({s.batch, m.padded_vocab()}, 3, 0, DType::kF32),
          .settings = m.upload(settings),
          .draws = m.uniform({s.batch, kRing}),
          .positions = m.counts(s.batch, s.seq - 1),
          .tokens = m.blank({s.batch}, DType::kI32),
          .history = m.counts(s.batch * kRing, 0).reshape({s.batch, kRing}),
          .vocab = s.vocab};
}

const Registration<Case> kCases([] {
  using enum Quantization;
  return std::vector{make_case(normed<kQkv, false>, "first qkv"),
                     make_case(normed<kQkv, true, true>, "qkv, rmsnorm"),
                     make_case(plain<kProj>, "proj"),
                     make_case(normed<kUp, true>, "up"),
                     make_case(plain<kUp>, "up, no norm"),
                     make_case(gated<true>, "gated up"),
                     make_case(gated<true, true>, "gated up, gelu"),
                     make_case(gated<false>, "gated up, no norm"),
                     make_case(after_normed_branch, "after a normed branch"),
                     make_case(layer_input<true>, "layer input"),
                     make_case(plain<kDown>, "down"),
                     make_case(head, "head"),
                     make_case(adapted<normed<kQkv, true, true>, 16>, "qkv, rmsnorm, lora"),
                     make_case(adapted<gated<false>, 24>, "gated up, no norm, lora"),
                     make_case(adapted<layer_input<true>, 3>, "layer input, lora of an odd rank"),
                     make_case(adapted<layer_input<false>, 3>, "layer input, no norm, lora"),
                     make_case(with_mixed_adapters<plain<kDown>>, "down, mixed adapters"),
                     make_case(quantized<plain<kUp>, kFp8>, "up, fp8"),
                     make_case(quantized<gated<true>, kInt4>, "gated up, int4"),
                     make_case(quantized<adapted<plain<kDown>, 16>, kNf4>, "down, nf4, lora"),
                     make_case(quantized<adapted<after_normed_branch, 8>, kFp8>,
                               "after a normed branch, fp8, lora"),
                     make_case(fill_cache<true>, "one prompt"),
                     make_case(fill_cache<false>, "each row"),
                     make_case(attention<false>),
                     make_case(attention<true>, "grouped, window"),
                     make_case(attention_with_sinks, "sinks"),
                     make_case(model<true>, "one row"),
                     make_case(model<false>, "each row"),
                     make_case(paged_model, "pages"),
                     make_case(sample<true>, "greedy"),
                     make_case(sample<false>, "top-k and top-p")};
});

}  // namespace
}  // namespace kiln::lab
