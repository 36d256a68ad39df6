#include "ops/block_diagonal.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// For each element of the stacked blocks, where it lies in the matrix.
std::vector<int64_t> places_in(const Tensor& matrix, const BlockRows& blocks) {
  std::vector<int64_t> places;
  const int64_t width = matrix.cols() / blocks.count;
  for (int64_t block = 0; block < blocks.count; ++block) {
    for (int64_t row = blocks.rows[block].first; row < blocks.rows[block].end(); ++row) {
      for (int64_t i = 0; i < width; ++i) places.push_back(row * matrix.cols() + block * width + i);
    }
  }
  return places;
}

void compute(const BlockDiagonal& op, Values& v) {
  const std::vector<int64_t> places = places_in(op.matrix, op.places);
  for (std::size_t i = 0; i < places.size(); ++i)
    v["matrix"][places[i]] = op.factor * v["blocks"][i];
}

void compute(const BlockDiagonalBackward& op, Values& v) {
  const std::vector<int64_t> places = places_in(op.dmatrix, op.places);
  for (std::size_t i = 0; i < places.size(); ++i)
    v["dblocks"][i] += op.factor * v["dmatrix"][places[i]];
}

double objective(const BlockDiagonalBackward& op, Values& v) {
  v["matrix"] = Vector(op.dmatrix.size());
  compute(BlockDiagonal{op.dblocks, op.dmatrix, op.places, op.factor}, v);
  return dot(v["matrix"], v["dmatrix"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<BlockDiagonal>(compute),
                     reference<BlockDiagonalBackward>(compute, objective)};
});

}  // namespace

}  // namespace kiln::lab::float64
