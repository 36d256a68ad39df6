#include "ops/row_copies.h"
#include "core/host_tensor.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

/// Each row of x is a copy of any row of y, so those have none, one or several.
SumCopies sum_copies(Maker& m) {
  const Shape x = m.activation(m.s.channels);
  const int64_t copies = m.s.batch * m.s.seq;
  const Tensor firsts = host_tensor({ceil_div(2 * copies, 3)}, DType::kI32);
  const Tensor nexts = host_tensor({copies}, DType::kI32);
  std::ranges::fill(elements<int32_t>(firsts), kIdleRow);
  const Random random = m.next_random();
  for (int32_t copy = 0; copy < copies; ++copy)
    nexts.as<int32_t>()[copy] =
        std::exchange(firsts.as<int32_t>()[random.bits(copy) % firsts.size()], copy);
  return {m.normal(x), m.upload(firsts), m.upload(nexts), m.blank({firsts.size(), m.s.channels})};
}

ScaleRows scale_rows(Maker& m) {
  return {m.normal(m.activation(m.s.channels)), m.normal({m.s.batch * m.s.seq}, 1, 0, DType::kF32)};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(sum_copies), make_case(scale_rows)};
});

}  // namespace
}  // namespace kiln::lab
