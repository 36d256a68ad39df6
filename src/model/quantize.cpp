#include "model/quantize.h"

#include "core/host_tensor.h"
#include "ops/dequantize.h"

namespace kiln {
namespace {

using Values = std::array<float, kQuantizationBlock>;

void encode_nf4(const Values& values, float scale, uint8_t* codes) {
  const float inverse = scale > 0 ? 1 / scale : 0;
  // A code is the number of midpoints between levels that lie below its value.
  std::array<int32_t, kQuantizationBlock> levels{};
  for (std::size_t level = 1; level < kNf4Levels.size(); ++level) {
    const float midpoint = (kNf4Levels[level - 1] + kNf4Levels[level]) / 2;
    for (std::size_t i = 0; i < values.size(); ++i)
      levels[i] += values[i] * inverse > midpoint ? 1 : 0;
  }
  for (std::size_t i = 0; i < values.size(); i += 2)
    codes[i / 2] = static_cast<uint8_t>(16 * levels[i] + levels[i + 1]);
}

/// Returns the block's scale.
float encode_block(const Values& values, Quantization format, DType dtype, uint8_t* codes) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  if (format == Quantization::kNf4) {
    const float scale = dtype == DType::kBF16 ? from_bf16(to_bf16(largest)) : largest;
    encode_nf4(values, scale, codes);
    return scale;
  }
  // This brings the largest magnitude into [128, 256), which E4M3 holds.
  const float scale = std::ldexp(1.0F, std::ilogb(std::max(largest, 0x1p-100F)) - 7);
  for (const float value : values) *codes++ = Fp8Format::of(DType::kE4M3).encode(value / scale);
  return scale;
}

}  // namespace

QuantizedMatrix quantize(const Tensor& matrix, Quantization format, DType dtype) {
  const Tensor codes = host_tensor({code_bytes(matrix.size(), format)}, DType::kU8);
  const Tensor scales = host_tensor({matrix.size() / kQuantizationBlock});
  const bool is_bf16 = matrix.dtype() == DType::kBF16;
  const auto* halves = static_cast<const uint16_t*>(matrix.data());
  const auto* floats = static_cast<const float*>(matrix.data());
#pragma omp parallel for
  for (int64_t block = 0; block < scales.size(); ++block) {
    const int64_t first = block * kQuantizationBlock;
    Values values{};
    for (int64_t i = 0; i < kQuantizationBlock; ++i)
      values[i] = is_bf16 ? from_bf16(halves[first + i]) : floats[first + i];
    scales.as<float>()[block] =
        encode_block(values, format, dtype, codes.as<uint8_t>() + code_bytes(first, format));
  }
  return {codes, with_dtype(scales, dtype), matrix.shape()};
}

}  // namespace kiln
