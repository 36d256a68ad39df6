#include "ops/row_copies.h"
#include <span>
#include "cpu/simd.h"

namespace kiln::cpu {
namespace {

bool sum_copies(Call& call, const SumCopies& op) {
  if (call.dry()) return true;
  const int64_t cols = op.y.cols();
  for_pieces(op.y.rows(), 1, [&](int64_t row, int64_t) {
    float* to = op.y.as<float>() + row * cols;
    std::fill_n(to, cols, 0.0F);
    for (int32_t copy = op.firsts.as<int32_t>()[row]; copy != kIdleRow;
         copy = op.nexts.as<int32_t>()[copy])
      add_to(to, op.x.as<float>() + copy * cols, cols);
  });
  return true;
}

bool scale_rows(Call& call, const ScaleRows& op) {
  if (call.dry()) return true;
  for_pieces(op.x.rows(), 1, [&](int64_t row, int64_t) {
    const float factor = op.factors.as<float>()[row];
    for (float& value : std::span(op.x.as<float>() + row * op.x.cols(), op.x.cols()))
      value *= factor;
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", sum_copies), variant("cpu", scale_rows)});
});

}  // namespace
}  // namespace kiln::cpu
