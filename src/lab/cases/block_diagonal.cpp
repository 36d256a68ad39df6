#include "ops/block_diagonal.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

constexpr int64_t kRank = 16;
constexpr float kFactor = 1.5F;

/// Adapters on Q and V, which is PEFT's default.
BlockRows queries_and_values(const AttentionShape& shape) {
  return {{{0, shape.query_width()}, {shape.value_column(0), shape.kv_width()}}, 2};
}

BlockDiagonal diagonal(Maker& m) {
  const AttentionShape shape = m.grouped_attention();
  return {m.normal({shape.query_width() + shape.kv_width(), kRank}),
          m.blank({shape.qkv_width(), 2 * kRank}), queries_and_values(shape), kFactor};
}

BlockDiagonalBackward diagonal_backward(Maker& m) {
  const BlockDiagonal op = diagonal(m);
  return {m.normal(op.matrix.shape(), 1, 0, DType::kF32), m.gradient(op.blocks.shape()), op.places,
          kFactor, m.s.accumulate};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(diagonal), make_case(diagonal_backward)};
});

}  // namespace

}  // namespace kiln::lab
