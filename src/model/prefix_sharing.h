// The answers to one prompt follow each other in a packed batch, and each has its own copy of the
// prompt. A pass can work on the distinct tokens alone, as one row, with no copies and no padding.
// Only the ops that mix tokens need the batch's own rows, so their input is spread to those and
// their output collected. So each of their kernels serves as it is.
#pragma once

#include <compare>
#include "ops/executor.h"

namespace kiln {

struct Batch;

/// How N distinct tokens stand in (B, T) rows. Each index is into the flat tensor, or kIdleRow.
/// The scored tokens come first among the N. Without any sharing, each function returns its
/// argument.
struct PrefixSharing {
  Tensor firsts{};         ///< (N): each token's first place.
  Tensor nexts{};          ///< (B, T): the next place of the same token.
  Tensor sources{};        ///< (B, T): each place's token.
  Tensor first_sources{};  ///< The same, at the first places only.
  Tensor targets{};        ///< Of so many of the first tokens that all scored ones are among them.

  explicit operator bool() const { return static_cast<bool>(firsts); }

  /// From (1, N, C) to (B, T, C).
  [[nodiscard]] Tensor spread(Executor& executor, const Tensor& x) const;
  [[nodiscard]] Tensor spread_backward(Executor& executor, const Tensor& dy) const;
  /// From (B, T, C) to (1, N, C).
  [[nodiscard]] Tensor collect(Executor& executor, const Tensor& x) const;
  [[nodiscard]] Tensor collect_backward(Executor& executor, const Tensor& dy) const;
};

/// N, and the size of the `targets`. Each new one costs a graph and tuning, so both are rounded up.
/// They are 0 if sharing would save too little.
struct SharingSizes {
  int64_t tokens = 0, targets = 0;
  auto operator<=>(const SharingSizes&) const = default;
};

inline constexpr int64_t kSharingPlanes = 7;

/// On the host, for a packed batch: fills int32 `planes` (kSharingPlanes, B, T). A sequence shares
/// the unscored tokens that it begins with, as far as the one before it has the same.
[[nodiscard]] SharingSizes find_shared_prefixes(const Batch& batch, const Tensor& planes);

/// The batch with its `sharing`, as views of those planes, wherever they are by now.
[[nodiscard]] Batch with_shared_prefixes(Batch batch, const Tensor& planes, SharingSizes sizes);

}  // namespace kiln
