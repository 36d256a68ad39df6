#include "ops/delta_net.h"
#include <algorithm>
#include "core/host_tensor.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

/// The case's heads are those of the values, and its kv_heads those of the keys.
DeltaShape shape_of(const Maker& m) {
  const AttentionShape heads = m.grouped_attention();
  const int64_t size = std::min(heads.head_size, DeltaShape::kLargestHead);
  // Only the tuned kernels need keys and values of one size.
  return {heads.kv_heads, heads.heads, size, std::min(size + 4, DeltaShape::kLargestHead)};
}

/// Small values for a gradient that the op fills only in part, so that they hide no error.
Tensor partly_filled(Maker& m, const Tensor& x) { return m.normal(x.shape(), 1e-6F); }

template <bool Packed>
DeltaConv conv(Maker& m) {
  const DeltaShape shape = shape_of(m);
  return {.x = m.normal(m.activation(shape.width())),
          .weight = m.normal({shape.qkv_width(), DeltaShape::kTaps}, 0.5F, 0, DType::kF32),
          .sequence_starts = Packed ? m.sequence_starts() : Tensor(),
          .y = m.blank(m.activation(shape.qkv_width())),
          .shape = shape};
}

template <bool Packed, bool Frozen>
DeltaConvBackward conv_backward(Maker& m) {
  const DeltaConv op = conv<Packed>(m);
  return {m.normal(op.y.shape()),
          op.x,
          op.weight,
          op.sequence_starts,
          partly_filled(m, op.x),
          Frozen ? Tensor() : m.gradient(op.weight.shape()),
          op.shape,
          m.s.accumulate};
}

/// The heads remember from a few tokens to hundreds, so that a leak between sequences shows.
Tensor a_logs(Maker& m, const DeltaShape& shape) {
  const Tensor host = host_tensor({shape.value_heads});
  for (int64_t head = 0; head < shape.value_heads; ++head)
    host.as<float>()[head] = static_cast<float>(head % 3) * 2.5F - 5.5F;
  return m.upload(host);
}

template <bool Packed>
DeltaRule rule(Maker& m) {
  const DeltaConv before = m.ran(conv<Packed>(m));
  const DeltaShape& shape = before.shape;
  return {before.y,
          before.x,
          a_logs(m, shape),
          m.normal({shape.value_heads}, 0.5F, 0, DType::kF32),
          before.sequence_starts,
          m.blank(m.activation(shape.value_width())),
          shape};
}

template <bool Packed, bool Frozen>
DeltaRuleBackward rule_backward(Maker& m) {
  const DeltaRule op = rule<Packed>(m);
  const auto gradient = [&] { return Frozen ? Tensor() : m.gradient(op.a_log.shape()); };
  return {m.normal(op.y.shape()),
          op.qkv,
          op.x,
          op.a_log,
          op.dt_bias,
          op.sequence_starts,
          m.blank(op.qkv.shape()),
          partly_filled(m, op.x),
          gradient(),
          gradient(),
          op.shape,
          m.s.accumulate};
}

GatedNorm norm(Maker& m) {
  const DeltaShape shape = shape_of(m);
  const Shape values = m.activation(shape.value_width());
  return {m.normal(values, 2, 1),
          m.normal(m.activation(shape.width()), 2),
          m.norm_weight(shape.value_size),
          m.blank(values),
          shape,
          0.25F};
}

template <bool Frozen>
GatedNormBackward norm_backward(Maker& m) {
  const GatedNorm op = norm(m);
  return {m.normal(op.y.shape()),
          op.mixed,
          op.x,
          op.weight,
          m.blank(op.y.shape()),
          partly_filled(m, op.x),
          Frozen ? Tensor() : m.gradient(op.weight.shape()),
          op.shape,
          op.epsilon,
          m.s.accumulate};
}

/// B sequences, of which the last is new. Their slots fall, and slot 0 is not in use.
template <int64_t Tokens>
DeltaStep step(Maker& m) {
  const DeltaShape shape = shape_of(m);
  const int64_t rows = m.s.batch * Tokens;
  const Tensor positions = host_tensor({rows}, DType::kI32);
  const Tensor slots = host_tensor({rows}, DType::kI32);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t slot = m.s.batch - row / Tokens;
    slots.as<int32_t>()[row] = static_cast<int32_t>(slot);
    positions.as<int32_t>()[row] =
        static_cast<int32_t>((slot == 1 && m.s.batch > 1 ? 0 : m.s.seq) + row % Tokens);
  }
  return {m.normal({rows, 1, shape.width()}),
          m.normal({shape.qkv_width(), DeltaShape::kTaps}, 0.5F, 0, DType::kF32),
          a_logs(m, shape),
          m.normal({shape.value_heads}, 0.5F, 0, DType::kF32),
          m.norm_weight(shape.value_size),
          m.upload(positions),
          m.upload(slots),
          m.normal({m.s.batch + 1, shape.value_heads, shape.state_floats()}, 1, 0, DType::kF32),
          m.blank({rows, 1, shape.value_width()}),
          shape,
          0.25F};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(conv<false>),
                     make_case(conv<true>, "packed"),
                     make_case(conv_backward<false, true>, "frozen"),
                     make_case(conv_backward<true, false>, "packed"),
                     make_case(rule<false>),
                     make_case(rule<true>, "packed"),
                     make_case(rule_backward<false, true>, "frozen"),
                     make_case(rule_backward<true, false>, "packed"),
                     make_case(norm),
                     make_case(norm_backward<true>, "frozen"),
                     make_case(norm_backward<false>),
                     make_case(step<1>, "decoding"),
                     make_case(step<5>, "prompts")};
});

}  // namespace
}  // namespace kiln::lab
