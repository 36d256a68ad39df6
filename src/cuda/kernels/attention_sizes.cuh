#pragma once

#include "ops/attention_shape.h"

namespace kiln::cuda {

/// The sizes of a call, and which keys its queries see.
struct AttentionSizes {
  const int32_t* sequence_starts;
  int batch, seq, heads, kv_heads, group;
  int window;  ///< If there is none, it is longer than a padded row.

  template <class TypedOp>
  static AttentionSizes of(const TypedOp& op) {
    const auto narrow = [](int64_t value) { return static_cast<int>(value); };
    const int64_t seq = op.qkv.shape()[1];
    const bool limited = op.shape.window > 0 && op.shape.window < seq;
    return {op.sequence_starts.template as<int32_t>(),
            narrow(op.qkv.shape()[0]),
            narrow(seq),
            narrow(op.shape.heads),
            narrow(op.shape.kv_heads),
            narrow(op.shape.group()),
            narrow(limited ? op.shape.window : seq + 128)};
  }

  /// The earliest key that query t sees. It never falls as t rises, even past the row's end.
  [[nodiscard]] __device__ int first_key(int row, int t) const {
    const int start = sequence_starts != nullptr ? sequence_starts[row * seq + min(t, seq - 1)] : 0;
    return max(start, t - window + 1);
  }
  /// The first query after `key` that does not see it, or `padded_seq`.
  [[nodiscard]] __device__ int query_end(int row, int key, int padded_seq) const {
    int end = min(key + window, padded_seq);
    for (int seeing = key; sequence_starts != nullptr && seeing + 1 < end;) {
      const int middle = (seeing + end) / 2;
      (first_key(row, middle) <= key ? seeing : end) = middle;
    }
    return end;
  }

  /// Where a head of keys (0) or of values (1) lies among all the heads in a row of qkv.
  [[nodiscard]] __device__ int kv_place(int kv_head, int which) const {
    return heads + which * kv_heads + kv_head;
  }
};

}  // namespace kiln::cuda
