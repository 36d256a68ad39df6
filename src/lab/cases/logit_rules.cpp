#include "ops/logit_rules.h"
#include "core/host_tensor.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

/// Forbidden logits are so large that they hide any error in the others, so one case has none.
template <bool Masked>
AdjustLogits adjust(Maker& m) {
  const CaseShape& s = m.s;
  const Tensor slots = host_tensor({s.batch}, DType::kI32);
  for (int64_t row = 0; row < s.batch; ++row)
    slots.as<int32_t>()[row] = static_cast<int32_t>(row % 4 == 1 ? -1 : s.batch - 1 - row);
  return {.logits = m.normal({s.batch, m.padded_vocab()}, 3, 0, DType::kF32),
          .tokens = m.integers({s.batch}, 0, s.vocab - 1),
          .slots = m.upload(slots),
          .penalties = m.normal({s.batch, kPenaltyFloats}, 0.1F, 1.3F, DType::kF32),
          .tallies = m.integers({s.batch, s.vocab}, 0, 5),
          .biases = m.normal({s.batch, s.vocab}, 1, 0, DType::kF32),
          .masks = m.integers({s.batch, ceil_div(s.vocab, 8)}, Masked ? 0 : 255, 255, DType::kU8),
          .adjusted = m.blank({s.batch, m.padded_vocab()}, DType::kF32)};
}

ScoreTokens score(Maker& m) {
  const CaseShape& s = m.s;
  const Shape rings{s.batch, 3, 1 + kMostLogprobs};
  const Tensor wanted = host_tensor({s.batch}, DType::kI32);
  for (int64_t row = 0; row < s.batch; ++row)
    wanted.as<int32_t>()[row] = std::array<int32_t, 4>{kMostLogprobs, -1, 0, 5}.at(row % 4);
  return {.logits = m.normal({s.batch, m.padded_vocab()}, 3, 0, DType::kF32),
          .tokens = m.integers({s.batch}, 0, s.vocab - 1),
          .positions = m.integers({s.batch}, 1, s.seq),
          .wanted = m.upload(wanted),
          .logprobs = m.normal(rings, 1, 0, DType::kF32),
          .ids = m.integers(rings, 0, 9),
          .vocab = s.vocab};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(adjust<false>, "penalties and biases"),
                     make_case(adjust<true>, "with masks"), make_case(score)};
});

}  // namespace
}  // namespace kiln::lab
