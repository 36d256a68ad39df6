#pragma once

#include "ops/field.h"

namespace kiln {

/// How a row of qkv is laid out: all query heads, then the key heads, then the value heads.
struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;  ///< Each serves `group()` query heads in a row.
  int64_t head_size = 0;
  int64_t window = 0;  ///< A query sees at most so many keys, its own included. 0 means no limit.

  [[nodiscard]] KILN_HOST_DEVICE int64_t group() const { return heads / kv_heads; }
  [[nodiscard]] KILN_HOST_DEVICE int64_t query_width() const { return heads * head_size; }
  [[nodiscard]] KILN_HOST_DEVICE int64_t kv_width() const { return kv_heads * head_size; }
  [[nodiscard]] KILN_HOST_DEVICE int64_t qkv_width() const {
    return query_width() + 2 * kv_width();
  }

  [[nodiscard]] AttentionShape without_window() const { return {heads, kv_heads, head_size}; }

  // The columns of qkv at which a query head's query, key and value start.
  [[nodiscard]] KILN_HOST_DEVICE int64_t query_column(int64_t head) const {
    return head * head_size;
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t key_column(int64_t head) const {
    return query_width() + head / group() * head_size;
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t value_column(int64_t head) const {
    return key_column(head) + kv_width();
  }

  /// The earliest key that the query at `t` sees, in a sequence that begins at `start`.
  [[nodiscard]] KILN_HOST_DEVICE int64_t first_key(int64_t t, int64_t start = 0) const {
    return window > 0 && t - window >= start ? t - window + 1 : start;
  }

  [[nodiscard]] auto fields() const {
    return std::array{setting("heads", heads), setting("kv_heads", kv_heads != heads),
                      setting("head_size", head_size), setting("window", window)};
  }
};

}  // namespace kiln
