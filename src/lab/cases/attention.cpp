#include "ops/attention.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

enum class Form : uint8_t { kPlain, kGrouped, kWindow, kPacked };

template <Form Which, bool Training = true>
Attention forward(Maker& m) {
  AttentionShape shape = Which == Form::kPlain ? m.attention() : m.grouped_attention();
  if (Which == Form::kWindow) shape.window = m.s.seq / 3 + 1;
  return {.qkv = m.normal(m.activation(shape.qkv_width())),
          .sequence_starts = Which == Form::kPacked ? m.sequence_starts() : Tensor(),
          .y = m.blank(m.activation(shape.query_width())),
          .lse = Training ? m.blank({m.s.batch, shape.heads, m.s.seq}, DType::kF32) : Tensor(),
          .shape = shape};
}

template <Form Which, bool WithBias = Which == Form::kPlain>
AttentionBackward backward(Maker& m) {
  const Attention op = m.ran(forward<Which>(m));
  return {.dy = m.normal(op.y.shape()),
          .qkv = op.qkv,
          .sequence_starts = op.sequence_starts,
          .y = op.y,
          .lse = op.lse,
          .dqkv = m.blank(op.qkv.shape()),
          .dbias = WithBias ? m.gradient({op.qkv.cols()}) : Tensor(),
          .shape = op.shape,
          .accumulate = m.s.accumulate};
}

template <bool WithBias>
Fp8AttentionBackward fp8_backward(Maker& m) {
  AttentionBackward plain = backward<Form::kPlain, WithBias>(m);
  plain.dqkv = {};
  return {plain, m.cast(plain.qkv.shape(), DType::kE5M2)};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(forward<Form::kPlain>, "training"),
                     make_case(forward<Form::kPlain, false>, "inference"),
                     make_case(forward<Form::kGrouped>, "grouped"),
                     make_case(forward<Form::kWindow>, "grouped, window"),
                     make_case(forward<Form::kPacked>, "grouped, packed"),
                     make_case(backward<Form::kPlain>),
                     make_case(backward<Form::kPlain, false>, "no bias"),
                     make_case(backward<Form::kGrouped>, "grouped"),
                     make_case(backward<Form::kWindow>, "grouped, window"),
                     make_case(backward<Form::kPacked>, "grouped, packed"),
                     make_case(fp8_backward<true>),
                     make_case(fp8_backward<false>, "no bias")};
});

}  // namespace
}  // namespace kiln::lab
