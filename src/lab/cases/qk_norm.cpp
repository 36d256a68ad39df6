#include "ops/qk_norm.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

QkNorm forward(Maker& m) {
  const AttentionShape shape = m.grouped_attention();
  const Shape qkv = m.activation(shape.qkv_width());
  return {.qkv = m.normal(qkv, 2, 1),
          .q_weight = m.norm_weight(shape.head_size),
          .k_weight = m.norm_weight(shape.head_size),
          .y = m.blank(qkv),
          .rstd = m.blank({m.s.batch * m.s.seq, shape.heads + shape.kv_heads}, DType::kF32),
          .shape = shape,
          .epsilon = 0.25F};
}

template <bool Frozen>
QkNormBackward backward(Maker& m) {
  const QkNorm op = m.ran(forward(m));
  const auto gradient = [&] { return Frozen ? Tensor() : m.gradient({op.shape.head_size}); };
  return {.dy = m.normal(op.y.shape()),
          .qkv = op.qkv,
          .rstd = op.rstd,
          .q_weight = op.q_weight,
          .k_weight = op.k_weight,
          .dqkv = m.blank(op.y.shape()),
          .dq_weight = gradient(),
          .dk_weight = gradient(),
          .shape = op.shape,
          .accumulate = m.s.accumulate};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(forward), make_case(backward<false>),
                     make_case(backward<true>, "frozen")};
});

}  // namespace
}  // namespace kiln::lab
