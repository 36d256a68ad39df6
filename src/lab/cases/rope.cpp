#include "ops/rope.h"
#include "lab/cases/maker.h"
#include "model/rotary.h"

namespace kiln::lab {
namespace {

Rope forward(Maker& m) {
  AttentionShape shape = m.grouped_attention();
  shape.head_size = std::max<int64_t>(shape.head_size / 2, 1) * 2;
  std::vector<float> frequencies = rope_frequencies({}, shape.head_size);
  return {.qkv = m.normal(m.activation(shape.qkv_width())),
          .frequencies = m.upload({frequencies.data(), {shape.head_size / 2}, DType::kF32}),
          .shape = shape};
}

Rope backward(Maker& m) {
  Rope op = forward(m);
  op.inverse = true;
  return op;
}

/// Angles of so many turns need a sine that reduces its argument exactly.
Rope far_positions(Maker& m) {
  Rope op = forward(m);
  op.positions = m.counts(m.s.batch * m.s.seq, 131071);
  op.factor = 1.25F;
  return op;
}

Rope partial(Maker& m) {
  Rope op = far_positions(m);
  op.unturned = std::min(ceil_div(op.shape.head_size, 8) * 2, op.shape.head_size - 2);
  op.frequencies = op.frequencies.slice(0, op.pairs());
  return op;
}

const Registration<Case> kCases([] {
  return std::vector{make_case(forward), make_case(backward, "backward"),
                     make_case(far_positions, "far positions, YaRN"),
                     make_case(partial, "part of each head")};
});

}  // namespace
}  // namespace kiln::lab
