#include "formats/gguf/dtype.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"
#include "formats/fp16.h"
#include "formats/gguf/blocks.h"

namespace kiln::gguf {
namespace {

// The plain types, as blocks of one value.
struct F32Block {
  static constexpr std::size_t kValues = 1;
  static F32Block of(std::span<const float> values) { return {values[0]}; }
  [[nodiscard]] float at(std::size_t /*i*/) const { return value; }
  float value;
};
struct F16Block {
  static constexpr std::size_t kValues = 1;
  static F16Block of(std::span<const float> values) { return {to_fp16(values[0])}; }
  [[nodiscard]] float at(std::size_t /*i*/) const { return from_fp16(bits); }
  uint16_t bits;
};
struct Bf16Block {
  static constexpr std::size_t kValues = 1;
  static Bf16Block of(std::span<const float> values) { return {to_bf16(values[0])}; }
  [[nodiscard]] float at(std::size_t /*i*/) const { return from_bf16(bits); }
  uint16_t bits;
};

/// Calls `work` with a block of this type.
template <class Work>
auto with_block(Dtype dtype, const Work& work) {
  switch (dtype) {
    case Dtype::kF32:
      return work(F32Block());
    case Dtype::kF16:
      return work(F16Block());
    case Dtype::kBf16:
      return work(Bf16Block());
    case Dtype::kQ8:
      return work(Q8Block());
    case Dtype::kQ4K:
      return work(Q4KBlock());
    case Dtype::kQ5:
      return work(Q5Block());
    default:
      return work(Q6KBlock());
  }
}

void check_fits_fp16(std::span<const float> values, Dtype dtype, const std::string& name) {
  if (dtype == Dtype::kF32 || dtype == Dtype::kBf16) return;
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  if (largest > kLargestFp16 * (dtype == Dtype::kQ8 ? 127.0F : 1.0F))
    reject("{} has the value {}, which is too large for fp16; use --dtype bf16", name, largest);
}

}  // namespace

int64_t block_size(Dtype dtype) {
  return with_block(dtype, []<class Block>(Block) { return int64_t{Block::kValues}; });
}

int64_t stored_bytes(int64_t count, Dtype dtype) {
  return count / block_size(dtype) *
         with_block(dtype, []<class Block>(Block) { return int64_t{sizeof(Block)}; });
}

std::string encode(const Tensor& fp32, Dtype dtype, const std::string& name) {
  const std::span<const float> values = elements<float>(fp32);
  check_fits_fp16(values, dtype, name);
  std::string bytes(stored_bytes(fp32.size(), dtype), '\0');
  with_block(dtype, [&]<class Block>(Block) {
#pragma omp parallel for if (values.size() > 4096)
    for (std::size_t i = 0; i < values.size() / Block::kValues; ++i) {
      const Block block = Block::of(values.subspan(i * Block::kValues, Block::kValues));
      std::memcpy(&bytes[i * sizeof block], &block, sizeof block);
    }
  });
  return bytes;
}

Tensor decode(const char* bytes, const Shape& shape, Dtype dtype) {
  Tensor tensor = host_tensor(shape);
  const std::span<float> values = elements<float>(tensor);
  with_block(dtype, [&]<class Block>(Block) {
#pragma omp parallel for if (values.size() > 4096)
    for (std::size_t i = 0; i < values.size() / Block::kValues; ++i) {
      Block block{};
      std::memcpy(&block, bytes + i * sizeof block, sizeof block);
      for (std::size_t j = 0; j < Block::kValues; ++j) values[i * Block::kValues + j] = block.at(j);
    }
  });
  return tensor;
}

}  // namespace kiln::gguf
