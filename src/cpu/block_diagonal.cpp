#include "ops/block_diagonal.h"

#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// Calls `visit` with each element's index in the matrix, and in the stacked blocks or else -1.
template <class Visit>
void for_each_element(const Tensor& matrix, const BlockRows& places, const Visit& visit) {
  const int64_t width = matrix.cols() / places.count;
  for (int64_t row = 0, index = 0; row < matrix.rows(); ++row) {
    for (int64_t group = 0; group < places.count; ++group) {
      const int64_t stacked = places.stacked_row(row, group);
      for (int64_t i = 0; i < width; ++i) visit(index++, stacked < 0 ? -1 : stacked * width + i);
    }
  }
}

bool block_diagonal(Call& call, const BlockDiagonal& op) {
  if (call.dry()) return true;
  auto* matrix = op.matrix.as<float>();
  const auto* blocks = op.blocks.as<float>();
  for_each_element(op.matrix, op.places, [&](int64_t index, int64_t stacked) {
    matrix[index] = stacked < 0 ? 0 : op.factor * blocks[stacked];
  });
  return true;
}

bool block_diagonal_backward(Call& call, const BlockDiagonalBackward& op) {
  if (call.dry()) return true;
  const auto* dmatrix = op.dmatrix.as<float>();
  auto* dblocks = op.dblocks.as<float>();
  for_each_element(op.dmatrix, op.places, [&](int64_t index, int64_t stacked) {
    if (stacked >= 0)
      dblocks[stacked] = (op.accumulate ? dblocks[stacked] : 0) + op.factor * dmatrix[index];
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", block_diagonal, {"places", "factor"}),
                  variant("cpu", block_diagonal_backward, {"places", "factor", "accumulate"})});
});

}  // namespace

}  // namespace kiln::cpu
