#include "formats/gguf/dtype.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"
#include "formats/fp16.h"

namespace kiln::gguf {
namespace {

constexpr float kLargestCode = 127;

struct Q8Block {
  uint16_t scale;
  std::array<int8_t, kQ8Block> codes;
};

float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

Q8Block quantized(std::span<const float> values) {
  const float scale = largest_magnitude(values) / kLargestCode;
  Q8Block block{to_fp16(scale), {}};
  for (std::size_t i = 0; i < values.size() && scale >= 0x1p-126F; ++i)
    block.codes[i] = static_cast<int8_t>(std::lround(values[i] / scale));
  return block;
}

template <class Stored>
Stored load(const char* bytes, int64_t index) {
  Stored stored{};
  std::memcpy(&stored, bytes + index * sizeof stored, sizeof stored);
  return stored;
}

}  // namespace

int64_t stored_bytes(int64_t count, Dtype dtype) {
  if (dtype == Dtype::kQ8) return count / kQ8Block * int64_t{sizeof(Q8Block)};
  return count * (dtype == Dtype::kF32 ? 4 : 2);
}

std::string encode(const Tensor& fp32, Dtype dtype, const std::string& name) {
  const std::span<const float> values = elements<float>(fp32);
  std::string bytes(stored_bytes(fp32.size(), dtype), '\0');
  if (dtype == Dtype::kF32 || dtype == Dtype::kBf16) {
    const Tensor stored = with_dtype(fp32, dtype == Dtype::kF32 ? DType::kF32 : DType::kBF16);
    std::memcpy(bytes.data(), stored.data(), bytes.size());
    return bytes;
  }
  const bool is_q8 = dtype == Dtype::kQ8;
  if (const float largest = largest_magnitude(values);
      largest > kLargestFp16 * (is_q8 ? kLargestCode : 1))
    reject("{} has the value {}, which is too large for fp16; use --dtype bf16", name, largest);
  const auto store = [&](int64_t index, const auto& stored) {
    std::memcpy(&bytes[index * sizeof stored], &stored, sizeof stored);
  };
  const int64_t count = fp32.size() / (is_q8 ? kQ8Block : 1);
#pragma omp parallel for if (count > 4096)
  for (int64_t i = 0; i < count; ++i)
    is_q8 ? store(i, quantized(values.subspan(i * kQ8Block, kQ8Block)))
          : store(i, to_fp16(values[i]));
  return bytes;
}

Tensor decode(const char* bytes, const Shape& shape, Dtype dtype) {
  Tensor tensor = host_tensor(shape);
  auto* values = tensor.as<float>();
  const int64_t count = tensor.size() / (dtype == Dtype::kQ8 ? kQ8Block : 1);
#pragma omp parallel for if (count > 4096)
  for (int64_t i = 0; i < count; ++i) {
    if (dtype == Dtype::kQ8) {
      const auto block = load<Q8Block>(bytes, i);
      const float scale = from_fp16(block.scale);
      for (int64_t j = 0; j < kQ8Block; ++j)
        values[i * kQ8Block + j] = scale * static_cast<float>(block.codes[j]);
    } else if (dtype == Dtype::kF32) {
      values[i] = load<float>(bytes, i);
    } else {
      const auto bits = load<uint16_t>(bytes, i);
      values[i] = dtype == Dtype::kF16 ? from_fp16(bits) : from_bf16(bits);
    }
  }
  return tensor;
}

}  // namespace kiln::gguf
