#pragma once

#include <vector>
#include "model/config.h"

namespace kiln {

/// The frequencies of each different RoPE among a model's layers, one after another.
class RopeTable {
 public:
  explicit RopeTable(const Config& config) {
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      const AttentionSpec spec = config.layer(layer).attention;
      if (!spec.rope || span_of(spec).count > 0) continue;
      const std::vector<float> own = rope_frequencies(*spec.rope, spec.shape.head_size);
      entries_.push_back({*spec.rope, spec.shape.head_size, {std::ssize(values), std::ssize(own)}});
      values.insert(values.end(), own.begin(), own.end());
      values.resize(round_up(std::ssize(values), kAlignedFloats));
    }
  }

  /// Where a layer's frequencies lie. The span is empty if the layer has no RoPE.
  [[nodiscard]] Span span_of(const AttentionSpec& spec) const {
    for (const Entry& entry : entries_) {
      if (entry.rope == spec.rope && entry.head_size == spec.shape.head_size) return entry.span;
    }
    return {};
  }

  std::vector<float> values;

 private:
  static constexpr int64_t kAlignedFloats = 8;  ///< A kernel loads so many at once.

  struct Entry {
    RopeConfig rope;
    int64_t head_size;
    Span span;
  };
  std::vector<Entry> entries_;
};

}  // namespace kiln
