#pragma once

#include "data/examples.h"

namespace kiln {

/// Whole examples in rows of `seq` positions. An example of n tokens takes n - 1 of them, since its
/// last token is only a target. The rows depend on the constructor's arguments alone, and their
/// number on neither `seed` nor `epoch`.
class Packing {
 public:
  /// The examples must outlive it. Those of a preference stay together, and none may take more than
  /// `seq` positions.
  Packing(const Examples& examples, int64_t seq, uint64_t seed, int64_t epoch);

  [[nodiscard]] int64_t rows() const { return std::ssize(row_starts_) - 1; }
  /// The share of all positions that is not padding.
  [[nodiscard]] double fullness() const;
  /// The indices of a row's examples. The rows are shuffled already.
  [[nodiscard]] std::span<const int64_t> examples_in(int64_t row) const;

  /// Fills `seq` of each, and returns how many targets are scored. Positions restart at 0 for each
  /// example. The padding is one more sequence, of token 0 with nothing scored. A row from `rows()`
  /// on is all padding.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the count is a by-product.
  int64_t fill_row(int64_t row, std::span<int32_t> tokens, std::span<int32_t> targets,
                   std::span<int32_t> positions, std::span<uint8_t> scored) const;

 private:
  const Examples* examples_;
  int64_t seq_;
  std::vector<int64_t> order_;
  std::vector<int64_t> row_starts_{0};  ///< Into `order_`.
};

}  // namespace kiln
