#include "ops/adapter.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

constexpr int64_t kRank = 16;
constexpr float kFactor = 1.5F;

/// Adapters on Q and V, which is PEFT's default.
BlockRows queries_and_values(const AttentionShape& shape) {
  return {{{0, shape.query_width()}, {shape.value_column(0), shape.kv_width()}}, 2};
}

BlockDiagonal diagonal(Maker& m) {
  const AttentionShape shape = m.grouped_attention();
  return {m.normal({shape.query_width() + shape.kv_width(), kRank}),
          m.blank({shape.qkv_width(), 2 * kRank}), queries_and_values(shape), kFactor};
}

BlockDiagonalBackward diagonal_backward(Maker& m) {
  const BlockDiagonal op = diagonal(m);
  return {m.normal(op.matrix.shape(), 1, 0, DType::kF32), m.gradient(op.blocks.shape()), op.places,
          kFactor, m.s.accumulate};
}

/// With adapters on Q, K and V.
template <bool WithBias>
AdaptedMatmul adapted(Maker& m) {
  const int64_t outputs = m.outputs(Projection::kQkv);
  return {m.normal(m.activation(m.s.channels)),
          m.matrix(Projection::kQkv),
          {m.normal(m.activation(3 * kRank)), m.matrix(outputs, 3 * kRank)},
          WithBias ? m.normal({outputs}) : Tensor(),
          m.blank(m.activation(outputs))};
}

template <int64_t Width>
AdaptedMatmul adapted_gradient(Maker& m) {
  return {m.normal(m.activation(m.s.mlp)),
          m.matrix(Projection::kUp),
          {m.normal(m.activation(Width)), m.normal({Width, m.s.channels}, 0.25F)},
          {},
          m.blank(m.activation(m.s.channels)),
          true};
}

template <auto Make>
Fp8AdaptedMatmul in_fp8(Maker& m) {
  const AdaptedMatmul op = Make(m);
  return {m.product(op.x.shape(), op.y.cols(), op.is_gradient ? DType::kE5M2 : DType::kE4M3),
          op.term, op.bias, op.y, op.is_gradient};
}

Fp8Tensor cast_of_rows(Maker& m, const Tensor& x, DType format) {
  Fp8Tensor cast = m.cast(x.shape(), format);
  cast.columns = {};
  cast.interleaved = false;
  return cast;
}

template <int64_t Width, bool Casts>
AdapterForward thin_product(Maker& m) {
  const Tensor x = m.normal(m.activation(m.s.mlp));
  return {x, m.matrix(Width, m.s.mlp), m.blank(m.activation(Width)),
          Casts ? cast_of_rows(m, x, DType::kE4M3) : Fp8Tensor()};
}

AdapterBackward backward_at(Maker& m, const BlockRows& places, int64_t outputs, int64_t rank) {
  const Shape low_rank = m.activation(places.count * rank);
  int64_t adapted_outputs = 0;
  for (const Span& rows : places.rows) adapted_outputs += rows.count;
  return {m.normal(m.activation(outputs)),
          m.normal(low_rank),
          m.normal({adapted_outputs, rank}),
          m.blank(low_rank),
          m.gradient({adapted_outputs, rank}),
          places,
          kFactor,
          m.s.accumulate};
}

template <int64_t Rank>
AdapterBackward backward(Maker& m) {
  const AttentionShape shape = m.grouped_attention();
  return backward_at(m, queries_and_values(shape), shape.qkv_width(), Rank);
}

AdapterBackward casting_backward(Maker& m) {
  AdapterBackward op = backward_at(m, {{{0, m.s.mlp}, {m.s.mlp, m.s.mlp}}, 2}, 2 * m.s.mlp, kRank);
  op.cast = cast_of_rows(m, op.dy, DType::kE5M2);
  return op;
}

const Registration<Case> kCases([] {
  return std::vector{make_case(diagonal),
                     make_case(diagonal_backward),
                     make_case(adapted<false>, "qkv"),
                     make_case(adapted<true>, "qkv, bias"),
                     make_case(adapted_gradient<kRank>, "gradient"),
                     make_case(adapted_gradient<88>, "gradient, rank 88"),
                     make_case(in_fp8<adapted<true>>, "qkv, bias"),
                     make_case(in_fp8<adapted_gradient<kRank>>, "gradient"),
                     make_case(thin_product<8, false>, "width 8"),
                     make_case(thin_product<kRank, true>, "width 16, cast"),
                     make_case(thin_product<24, false>, "width 24"),
                     make_case(thin_product<3 * kRank, true>, "width 48, cast"),
                     make_case(backward<8>, "rank 8"),
                     make_case(backward<kRank>, "rank 16"),
                     make_case(backward<32>, "rank 32"),
                     make_case(casting_backward, "cast")};
});

}  // namespace

}  // namespace kiln::lab
