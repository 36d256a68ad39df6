#pragma once

#include "kiln/tensor.h"
#include "model/lora_config.h"

namespace kiln {

/// A matrix as the op Dequantize takes it.
struct QuantizedMatrix {
  Tensor codes{}, scales{};
  Shape shape{};

  explicit operator bool() const { return static_cast<bool>(codes); }
  [[nodiscard]] bool is_fp8() const { return codes.size() == shape.size(); }
};

[[nodiscard]] constexpr int64_t code_bytes(int64_t weights, Quantization format) {
  return format == Quantization::kNf4 ? weights / 2 : weights;
}

/// Rounds a host matrix of whole blocks to the nearest codes, with scales in `dtype`. An NF4
/// block's scale is its largest magnitude. An FP8 block's is a power of two, so that a later cast
/// to FP8 with another such factor rounds nothing more.
[[nodiscard]] QuantizedMatrix quantize(const Tensor& matrix, Quantization format, DType dtype);

}  // namespace kiln
