#include "model/quantize.h"

#include "core/host_tensor.h"
#include "ops/dequantize.h"

namespace kiln {
namespace {

using Values = std::array<float, kQuantizationBlock>;

/// A smaller one would have a scale with no inverse in fp32.
constexpr float kLeastMagnitude = 0x1p-100F;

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

/// The nearest of the levels from −8 to 7, plus 8.
int32_t int4_code(float value, float inverse) {
  return static_cast<int32_t>(std::min(std::max(value * inverse + 8.5F, 0.0F), 15.0F));
}

/// The value of the largest magnitude goes near the level −8, which has no positive counterpart. So
/// the scale has a sign. Each trial rounds the values, and then fits the scale by least squares.
float int4_scale(const Values& values) {
  const float extreme = std::ranges::max(values, {}, [](float value) { return std::abs(value); });
  if (std::abs(extreme) < kLeastMagnitude) return 0;
  float best = 0;
  float most_explained = 0;
  for (const float level : {-7.0F, -7.5F, -8.0F, -8.5F, -9.0F}) {
    float product = 0;
    int32_t squares = 0;
#pragma omp simd reduction(+ : product, squares)
    for (int64_t i = 0; i < kQuantizationBlock; ++i) {
      const int32_t rounded = int4_code(values[i], level / extreme) - 8;
      product += static_cast<float>(rounded) * values[i];
      squares += rounded * rounded;
    }
    const float scale = product / static_cast<float>(squares);
    if (scale * product > most_explained) best = scale;
    most_explained = std::max(most_explained, scale * product);
  }
  return best;
}

/// Returns the block's scale.
float encode_block(const Values& values, Quantization format, DType dtype, uint8_t* codes) {
  const auto stored = [&](float scale) {
    return dtype == DType::kBF16 ? from_bf16(to_bf16(scale)) : scale;
  };
  if (format == Quantization::kInt4) {
    const float scale = stored(int4_scale(values));
    const float inverse = scale != 0 ? 1 / scale : 0;
    for (std::size_t i = 0; i < values.size(); i += 2)
      codes[i / 2] = static_cast<uint8_t>(16 * int4_code(values[i], inverse) +
                                          int4_code(values[i + 1], inverse));
    return scale;
  }
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  if (format == Quantization::kNf4) {
    encode_nf4(values, stored(largest), codes);
    return stored(largest);
  }
  if (format == Quantization::kInt8) {
    const float scale = stored(std::max(largest, kLeastMagnitude) / 127);
    for (const float value : values) *codes++ = static_cast<uint8_t>(std::lrint(value / scale));
    return scale;
  }
  // This brings the largest magnitude into [128, 256), which E4M3 holds.
  const float scale = std::ldexp(1.0F, std::ilogb(std::max(largest, kLeastMagnitude)) - 7);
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
  return {{codes, with_dtype(scales, dtype), format}, matrix.shape()};
}

}  // namespace kiln
