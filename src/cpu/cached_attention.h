#pragma once

#include <functional>

#include "kiln/tensor.h"
#include "ops/attention_shape.h"

namespace kiln::cpu {

/// Says where a row's cache has the token at a position: its keys, and right after them its values.
using CachedToken = std::function<float*(int64_t row, int64_t position)>;

/// Stores each row's keys and values at its position, and then lets it attend to its cache. A row's
/// result depends neither on the other rows nor on the number of threads.
void cached_attention(const AttentionShape& shape, const Tensor& qkv, const Tensor& positions,
                      const CachedToken& cached, const Tensor& sinks, const Tensor& y);

}  // namespace kiln::cpu
