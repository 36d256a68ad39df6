#pragma once

#include <array>
#include "ops/field.h"

namespace kiln {

/// The sizes of a Gated DeltaNet. A row of its projection has all queries, all keys, all values,
/// the output's gates z, and then one b and one a for each value head.
struct DeltaShape {
  static constexpr int kTaps = 4;               ///< Of the convolution.
  static constexpr int64_t kLargestHead = 128;  ///< A head's state must fit in a block's registers.

  int64_t key_heads = 0;
  int64_t value_heads = 0;  ///< `group()` of them in a row share a head of queries and keys.
  int64_t key_size = 0;
  int64_t value_size = 0;

  [[nodiscard]] KILN_HOST_DEVICE int64_t group() const { return value_heads / key_heads; }
  [[nodiscard]] KILN_HOST_DEVICE int64_t key_width() const { return key_heads * key_size; }
  [[nodiscard]] KILN_HOST_DEVICE int64_t value_width() const { return value_heads * value_size; }
  [[nodiscard]] KILN_HOST_DEVICE int64_t qkv_width() const {
    return 2 * key_width() + value_width();
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t width() const { return a_column(value_heads); }

  // The columns at which the parts of a value head start.
  [[nodiscard]] KILN_HOST_DEVICE int64_t query_column(int64_t head) const {
    return head / group() * key_size;
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t key_column(int64_t head) const {
    return key_width() + query_column(head);
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t value_column(int64_t head) const {
    return 2 * key_width() + head * value_size;
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t z_column(int64_t head) const {
    return value_column(head) + value_width();
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t b_column(int64_t head) const {
    return z_column(value_heads) + head;
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t a_column(int64_t head) const {
    return b_column(head) + value_heads;
  }

  /// The channels of the convolution that one value head reads.
  [[nodiscard]] KILN_HOST_DEVICE int64_t head_channels() const { return 2 * key_size + value_size; }
  /// What a value head remembers of a sequence; see DeltaStep.
  [[nodiscard]] KILN_HOST_DEVICE int64_t state_floats() const {
    return value_size * key_size + (kTaps - 1) * head_channels();
  }

  [[nodiscard]] auto fields() const {
    return std::array{setting("heads", key_heads), setting("heads", value_heads),
                      setting("head_size", key_size), setting("head_size", value_size)};
  }
  bool operator==(const DeltaShape&) const = default;
};

}  // namespace kiln
