#pragma once

#include "model/weights.h"

namespace kiln {

/// The keys and values of the tokens so far, for generation. A row holds one sequence, or else is a
/// page that any sequence may use.
class KvCache {
 public:
  /// No cache.
  KvCache() = default;
  KvCache(const Executor& executor, const Weights& weights, int64_t rows, int64_t capacity) {
    for (const Block& block : weights.blocks) {
      layers_.push_back(executor.allocate({rows, capacity, 2 * block.attention.shape.kv_width()},
                                          weights.buffers.dtype));
    }
  }

  /// (rows, capacity, keys and then values), or empty if there is no cache.
  [[nodiscard]] Tensor of(const Block& block) const {
    return layers_.empty() ? Tensor() : layers_[block.layer];
  }

  /// The same memory, for one sequence that takes the pages in their order.
  [[nodiscard]] KvCache as_one_row() const {
    KvCache joined = *this;
    for (Tensor& layer : joined.layers_) layer = layer.reshape({1, layer.rows(), layer.cols()});
    return joined;
  }

 private:
  std::vector<Tensor> layers_;
};

}  // namespace kiln
