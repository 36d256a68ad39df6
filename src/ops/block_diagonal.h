#pragma once

#include "ops/op.h"

namespace kiln {

/// The rows that up to four blocks take in a matrix. Block i has the i-th group of columns, and
/// all groups are equally wide. The rest of the matrix is zero.
struct BlockRows {
  static constexpr int kMost = 4;
  Span rows[kMost]{};  // NOLINT(modernize-avoid-c-arrays): kernels index it.
  int count = 0;

  explicit operator bool() const { return count > 0; }
  /// The row of the stacked blocks that an element lies in, or -1 outside all blocks.
  [[nodiscard]] KILN_HOST_DEVICE int64_t stacked_row(int64_t row, int64_t group) const {
    int64_t before = 0;
    for (int64_t i = 0; i < group; ++i) before += rows[i].count;
    const int64_t within = row - rows[group].first;
    return within >= 0 && within < rows[group].count ? before + within : -1;
  }
};

/// Sets `blocks`, which are stacked, along the diagonal of `matrix`, times `factor`. With this, the
/// adapters of Q, K and V take one matmul together.
struct BlockDiagonal {
  static constexpr std::string_view kName = "block_diagonal";
  Tensor blocks, matrix;
  BlockRows places{};
  float factor = 1;

  auto fields() {
    return std::array{in("blocks", blocks), out("matrix", matrix), setting("places", places),
                      setting("factor", factor != 1)};
  }
  static double flops() { return 0; }
};

/// dblocks from dmatrix, which is in fp32.
struct BlockDiagonalBackward {
  static constexpr std::string_view kName = "block_diagonal_backward";
  Tensor dmatrix, dblocks;
  BlockRows places{};
  float factor = 1;
  bool accumulate = false;

  auto fields() {
    return std::array{in("dmatrix", dmatrix), out("dblocks", dblocks, accumulate),
                      setting("places", places), setting("factor", factor != 1),
                      setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
