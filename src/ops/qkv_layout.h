#pragma once

#include "ops/attention_shape.h"

namespace kiln {

/// How the output of attention's first matmul differs from the qkv that AttentionShape describes.
struct QkvLayout {
  bool gated = false;           ///< Each query head is followed by as many gates for its output.
  bool normed_values = false;   ///< Each value head gets an RMSNorm with no weight.
  bool keys_as_values = false;  ///< There are no values; with `normed_values`, the keys serve.
  bool shared_kv = false;       ///< There are only queries. The rest is an earlier layer's.

  [[nodiscard]] KILN_HOST_DEVICE int64_t query_width(const AttentionShape& s) const {
    return (gated ? 2 : 1) * s.query_width();
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t width(const AttentionShape& s) const {
    return query_width(s) + (shared_kv ? 0 : (keys_as_values ? 1 : 2) * s.kv_width());
  }
  /// In these two, heads are counted through the queries, the keys and the values.
  [[nodiscard]] KILN_HOST_DEVICE int64_t normed_heads(const AttentionShape& s) const {
    return s.heads + (shared_kv ? 0 : (normed_values ? 2 : 1) * s.kv_heads);
  }
  [[nodiscard]] KILN_HOST_DEVICE int64_t column_of(const AttentionShape& s, int64_t head) const {
    if (head < s.heads) return (gated ? 2 : 1) * s.query_column(head);
    const int64_t in_kv = head - s.heads;
    return query_width(s) + (keys_as_values ? in_kv % s.kv_heads : in_kv) * s.head_size;
  }

  bool operator==(const QkvLayout&) const = default;
  [[nodiscard]] auto fields() const {
    return std::array{setting("gated", gated), setting("normed_values", normed_values),
                      setting("keys_as_values", keys_as_values), setting("shared_kv", shared_kv)};
  }
};

}  // namespace kiln
