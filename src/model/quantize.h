#pragma once

#include "ops/dequantize.h"

namespace kiln {

struct QuantizedMatrix : QuantizedWeights {
  Shape shape{};

  [[nodiscard]] bool has_whole_blocks_in_rows() const {
    return shape[-1] % kQuantizationBlock == 0;
  }
};

/// Rounds a host matrix of whole blocks to the nearest codes, with scales in `dtype`. The scale of
/// a block of NF4 or int8 gives its largest magnitude the largest code. That of int4 is the one of
/// a few that errs least. FP8's is a power of two, so that each weight is exact in bf16.
[[nodiscard]] QuantizedMatrix quantize(const Tensor& matrix, Quantization format, DType dtype);

}  // namespace kiln
