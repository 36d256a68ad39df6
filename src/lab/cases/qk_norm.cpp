#include "ops/qk_norm.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

template <bool SpansHeads>
QkNorm forward(Maker& m) {
  const AttentionShape shape = m.grouped_attention();
  const Shape qkv = m.activation(shape.qkv_width());
  const QkNormGroups groups(shape, SpansHeads);
  return {.qkv = m.normal(qkv, 2, 1),
          .q_weight = m.norm_weight(groups.query_size),
          .k_weight = m.norm_weight(groups.key_size),
          .y = m.blank(qkv),
          .rstd = m.blank({m.s.batch * m.s.seq, groups.count}, DType::kF32),
          .shape = shape,
          .epsilon = 0.25F,
          .spans_heads = SpansHeads};
}

template <bool Frozen, bool SpansHeads>
QkNormBackward backward(Maker& m) {
  const QkNorm op = m.ran(forward<SpansHeads>(m));
  const auto gradient = [&](const Tensor& weight) {
    return Frozen ? Tensor() : m.gradient(weight.shape());
  };
  return {.dy = m.normal(op.y.shape()),
          .qkv = op.qkv,
          .rstd = op.rstd,
          .q_weight = op.q_weight,
          .k_weight = op.k_weight,
          .dqkv = m.blank(op.y.shape()),
          .dq_weight = gradient(op.q_weight),
          .dk_weight = gradient(op.k_weight),
          .shape = op.shape,
          .accumulate = m.s.accumulate,
          .spans_heads = SpansHeads};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(forward<false>),
                     make_case(forward<true>, "across heads"),
                     make_case(backward<false, false>),
                     make_case(backward<true, false>, "frozen"),
                     make_case(backward<false, true>, "across heads"),
                     make_case(backward<true, true>, "across heads, frozen")};
});

}  // namespace
}  // namespace kiln::lab
