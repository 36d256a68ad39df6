#include "ops/qk_norm.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

enum class Form : uint8_t {
  kPlain,
  kAcrossHeads,
  kRope,
  kPositions,
  kGated,
  kNormedValues,
  kKeysAsValues,
  kShared
};
using enum Form;

template <Form Which>
QkNorm forward(Maker& m) {
  const AttentionShape shape = m.grouped_attention();
  const QkvLayout layout{Which == kGated, Which >= kNormedValues, Which == kKeysAsValues,
                         Which == kShared};
  const bool spans = Which == kAcrossHeads;
  const int64_t tokens = m.s.batch * m.s.seq;
  const Shape y = m.activation(shape.qkv_width());
  Rotation rope;
  // With gates, a quarter of each head turns.
  if (const int64_t pairs = shape.head_size / (Which == kGated ? 8 : 2);
      Which >= kRope && shape.head_size > 1)
    rope.frequencies = m.uniform({std::max<int64_t>(pairs, 1)});
  if (Which > kRope) rope = {m.counts(tokens, 131071), rope.frequencies, 1.25F};
  return {.qkv = m.normal(m.activation(layout.width(shape)), 2, 1),
          .q_weight = m.norm_weight(spans ? shape.query_width() : shape.head_size),
          .k_weight = layout.shared_kv ? Tensor()
                                       : m.norm_weight(spans ? shape.kv_width() : shape.head_size),
          .y = m.blank(y),
          .rstd = m.blank({tokens, spans ? 2 : layout.normed_heads(shape)}, DType::kF32),
          .shape = shape,
          .epsilon = 0.25F,
          .spans_heads = spans,
          .rope = rope,
          .layout = layout,
          .shared = layout.shared_kv ? m.normal(y) : Tensor()};
}

template <Form Which, bool Frozen = false>
QkNormBackward backward(Maker& m) {
  const QkNorm op = m.ran(forward<Which>(m));
  const auto gradient = [&](const Tensor& weight) {
    return Frozen || !weight ? Tensor() : m.gradient(weight.shape());
  };
  return {.dy = m.normal(op.y.shape()),
          .qkv = op.qkv,
          .rstd = op.rstd,
          .q_weight = op.q_weight,
          .k_weight = op.k_weight,
          .dqkv = m.normal(op.qkv.shape(), 0.01F),
          .dq_weight = gradient(op.q_weight),
          .dk_weight = gradient(op.k_weight),
          .shape = op.shape,
          .accumulate = m.s.accumulate,
          .spans_heads = op.spans_heads,
          .rope = op.rope,
          .layout = op.layout};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(forward<kPlain>),
                     make_case(forward<kAcrossHeads>, "across heads"),
                     make_case(forward<kRope>, "rope"),
                     make_case(forward<kPositions>, "positions"),
                     make_case(forward<kGated>, "gated"),
                     make_case(forward<kNormedValues>, "normed values"),
                     make_case(forward<kKeysAsValues>, "keys as values"),
                     make_case(forward<kShared>, "shared"),
                     make_case(backward<kPlain>),
                     make_case(backward<kAcrossHeads>, "across heads"),
                     make_case(backward<kAcrossHeads, true>, "across heads, frozen"),
                     make_case(backward<kRope, true>, "rope, frozen"),
                     make_case(backward<kPositions>, "positions"),
                     make_case(backward<kGated>, "gated"),
                     make_case(backward<kNormedValues>, "normed values"),
                     make_case(backward<kKeysAsValues>, "keys as values"),
                     make_case(backward<kShared>, "shared")};
});

}  // namespace
}  // namespace kiln::lab
