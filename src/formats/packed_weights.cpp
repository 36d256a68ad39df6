#include "formats/packed_weights.h"
#include <fmt/format.h>
#include <cmath>
#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {
namespace {

constexpr const char* kFactors = "_scale_inv";  // Despite the name, the codes are multiplied by it.
constexpr std::string_view kBlocks = "_blocks";
constexpr const char* kExponents = "_scales";
constexpr int64_t kBlockWeights = 32;
constexpr std::array<float, 8> kE2M1{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};

void check_bytes(const OtherParts::RawTensor& tensor, std::string_view dtype, const Shape& shape,
                 const std::string& source) {
  if (tensor.dtype != dtype || tensor.extents != extents_of(shape) ||
      tensor.bytes.size() != shape.size())
    reject("{}: {} is {} ({}) in {} bytes, expected {} {}", source, tensor.name, tensor.dtype,
           fmt::join(tensor.extents, ", "), tensor.bytes.size(), dtype, to_string(shape));
}

}  // namespace

bool PackedWeights::is_fp8(const std::string& name) const {
  return files_.contains(name) && files_.contains(name + kFactors);
}

bool PackedWeights::is_mxfp4(const std::string& name) const {
  return files_.contains(name + std::string(kBlocks)) && files_.contains(name + kExponents);
}

std::vector<std::string> PackedWeights::names() const {
  std::vector<std::string> names;
  for (const std::string& name : files_.names()) {
    const auto stem = [&](std::string_view end) {
      return name.ends_with(end) ? name.substr(0, name.size() - end.size()) : "";
    };
    // kiln does not quantise the activations, so it has no use for their scales.
    const bool is_scale = is_fp8(stem(kFactors)) || is_mxfp4(stem(kExponents)) ||
                          is_fp8(stem("activation_scale") + "weight") ||
                          is_fp8(stem("_activation_scale"));
    if (!is_scale) names.push_back(is_mxfp4(stem(kBlocks)) ? stem(kBlocks) : name);
  }
  return names;
}

bool PackedWeights::is_stored_as(const std::string& name, HfDtype dtype) const {
  return is_fp8(name) || is_mxfp4(name) ? dtype == HfDtype::kBf16
                                        : files_.is_stored_as(name, dtype);
}

Shape PackedWeights::scales_shape(const std::string& name, const Shape& shape) const {
  if (shape.rank() < 2) reject("{}: {} is in FP8, and is no matrix", files_.source(), name);
  const int rows = shape.rank() - 2;
  return shape.with(rows, ceil_div(shape[rows], fp8_block_[0]))
      .with(-1, ceil_div(shape[-1], fp8_block_[1]));
}

void PackedWeights::check(const std::string& name, const Shape& shape) const {
  const std::string& source = files_.source();
  if (is_fp8(name)) {
    check_bytes(files_.raw(name), "F8_E4M3", shape, source);
    const bool is_scalar = files_.raw(name + kFactors).extents.empty();
    files_.check(name + kFactors, is_scalar ? Shape{1} : scales_shape(name, shape));
  } else if (is_mxfp4(name)) {
    if (shape.rank() != 3 || shape[2] % kBlockWeights != 0)
      reject("{}: {} is in MXFP4, which cannot hold {}", source, name, to_string(shape));
    const Shape blocks = shape.with(2, shape[2] / kBlockWeights);
    check_bytes(files_.raw(name + std::string(kBlocks)), "U8",
                {blocks[0], blocks[1], blocks[2], kBlockWeights / 2}, source);
    check_bytes(files_.raw(name + kExponents), "U8", blocks, source);
  } else {
    files_.check(name, shape);
  }
}

Tensor PackedWeights::read_fp8(const std::string& name, const Shape& shape) const {
  const bool is_scalar = files_.raw(name + kFactors).extents.empty();
  const Tensor factors = host_tensor(is_scalar ? Shape{1} : scales_shape(name, shape));
  files_.read(name + kFactors, factors);
  std::array<float, 256> values{};
  for (std::size_t code = 0; code < values.size(); ++code)
    values.at(code) = Fp8Format::of(DType::kE4M3).decode(code);
  const Tensor codes = files_.raw(name).bytes;
  Tensor result = host_tensor(shape, DType::kBF16);
  const int64_t rows = shape[shape.rank() - 2];
  const int64_t cols = result.cols();
  const int64_t width = is_scalar ? cols : fp8_block_[1];
#pragma omp parallel for
  for (int64_t row = 0; row < result.rows(); ++row) {
    const int64_t band =
        is_scalar ? 0 : row / rows * ceil_div(rows, fp8_block_[0]) + row % rows / fp8_block_[0];
    const float* factor = factors.as<float>() + band * factors.cols();
    const uint8_t* from = codes.as<uint8_t>() + row * cols;
    uint16_t* to = result.as<uint16_t>() + row * cols;
    for (int64_t first = 0; first < cols; first += width, ++factor) {
      for (int64_t i = first; i < std::min(first + width, cols); ++i)
        to[i] = to_bf16(*factor * values[from[i]]);
    }
  }
  return result;
}

Tensor PackedWeights::read_mxfp4(const std::string& name, const Shape& shape) const {
  const Tensor codes = files_.raw(name + std::string(kBlocks)).bytes;
  const Tensor exponents = files_.raw(name + kExponents).bytes;
  Tensor result = host_tensor(shape, DType::kBF16);
#pragma omp parallel for
  for (int64_t block = 0; block < exponents.size(); ++block) {
    const float factor = std::ldexp(1.0F, exponents.as<uint8_t>()[block] - 127);
    const uint8_t* from = codes.as<uint8_t>() + block * kBlockWeights / 2;
    uint16_t* to = result.as<uint16_t>() + block * kBlockWeights;
    for (int64_t i = 0; i < kBlockWeights; ++i) {
      const int code = i % 2 == 0 ? from[i / 2] % 16 : from[i / 2] / 16;
      to[i] = to_bf16((code < 8 ? factor : -factor) * kE2M1[code % 8]);
    }
  }
  return result;
}

Tensor PackedWeights::read(const std::string& name, const Shape& shape) const {
  if (!is_fp8(name) && !is_mxfp4(name)) return files_.read(name, shape);
  check(name, shape);
  Tensor result = is_fp8(name) ? read_fp8(name, shape) : read_mxfp4(name, shape);
  files_.release_pages(is_fp8(name) ? name : name + std::string(kBlocks));
  return result;
}

OtherParts::RawTensor PackedWeights::raw(const std::string& name) const {
  if (!is_fp8(name)) return files_.raw(name);
  const Tensor values = read(name, files_.shape_of(name));
  return {name, "BF16", extents_of(values.shape()), values.view(0, {values.bytes()}, DType::kU8)};
}

}  // namespace kiln
