#pragma once

#include <vector>
#include "model/weights.h"

namespace kiln {

/// What the layers remember of the tokens so far, for generation. Attention has keys and values, in
/// rows that each hold one sequence or else are pages that any sequence may use. A recurrent layer
/// has a state for each of `slots` sequences.
class KvCache {
 public:
  /// No cache.
  KvCache() = default;
  KvCache(const Executor& executor, const Weights& weights, int64_t rows, int64_t capacity,
          int64_t slots = 1, bool in_fp8 = false) {
    for (const Block& block : weights.blocks) {
      if (const DeltaShape& delta = block.delta.shape; block.delta) {
        layers_.push_back(
            executor.allocate({slots, delta.value_heads, delta.state_floats()}, DType::kF32));
      } else if (block.attention.layout.shared_kv) {
        layers_.push_back(layers_[block.attention.kv_layer]);
      } else {
        layers_.push_back(executor.allocate({rows, capacity, 2 * block.attention.shape.kv_width()},
                                            in_fp8 ? DType::kE4M3 : weights.buffers.dtype));
      }
    }
  }

  /// (rows, capacity, keys and then values), or DeltaStep's states, or empty if there is no cache.
  [[nodiscard]] Tensor of(const Block& block) const {
    return layers_.empty() ? Tensor() : layers_[block.layer];
  }

  /// Copies one sequence's recurrent states to another slot.
  void copy_states(const Executor& executor, const Weights& weights, int64_t from,
                   int64_t to) const {
    for (const Block& block : weights.blocks) {
      if (block.delta) executor.copy(of(block).slice(from, 1), of(block).slice(to, 1));
    }
  }

  /// The same memory, for one sequence that takes the pages in their order. No layer may be
  /// recurrent.
  [[nodiscard]] KvCache as_one_row() const {
    KvCache joined = *this;
    for (Tensor& layer : joined.layers_) layer = layer.reshape({1, layer.rows(), layer.cols()});
    return joined;
  }

 private:
  std::vector<Tensor> layers_;
};

}  // namespace kiln
