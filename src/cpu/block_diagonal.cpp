#include "ops/block_diagonal.h"

#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// A row of the matrix has a stretch of `width` columns for each block. This calls `visit` with
/// each stretch's offset in the matrix, and with its offset in the stacked blocks or else -1.
template <class Visit>
void for_each_stretch(const Tensor& matrix, const BlockRows& places, const Visit& visit) {
  const int64_t width = matrix.cols() / places.count;
  for_pieces(matrix.rows(), 256, [&](int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; ++row) {
      for (int64_t group = 0; group < places.count; ++group) {
        const int64_t stacked = places.stacked_row(row, group);
        visit((row * places.count + group) * width, stacked < 0 ? -1 : stacked * width, width);
      }
    }
  });
}

bool block_diagonal(Call& call, const BlockDiagonal& op) {
  if (call.dry()) return true;
  auto* matrix = op.matrix.as<float>();
  const auto* blocks = op.blocks.as<float>();
  for_each_stretch(op.matrix, op.places, [&](int64_t at, int64_t stacked, int64_t width) {
    for (int64_t i = 0; i < width; ++i)
      matrix[at + i] = stacked < 0 ? 0 : op.factor * blocks[stacked + i];
  });
  return true;
}

bool block_diagonal_backward(Call& call, const BlockDiagonalBackward& op) {
  if (call.dry()) return true;
  const auto* dmatrix = op.dmatrix.as<float>();
  auto* dblocks = op.dblocks.as<float>();
  for_each_stretch(op.dmatrix, op.places, [&](int64_t at, int64_t stacked, int64_t width) {
    for (int64_t i = 0; stacked >= 0 && i < width; ++i) {
      dblocks[stacked + i] =
          (op.accumulate ? dblocks[stacked + i] : 0) + op.factor * dmatrix[at + i];
    }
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
