#include "lab/cases/maker.h"

#include <algorithm>
#include <cmath>

#include "core/host_tensor.h"

namespace kiln::lab {

Maker::Maker(Executor& executor, const CaseShape& case_shape)
    : s(case_shape), expert_width(s.mlp > 0 ? s.mlp : s.channels), executor_(executor) {
  if (s.kv_heads == 0) s.kv_heads = s.heads;
  if (s.head_size == 0) s.head_size = s.channels / s.heads;
  if (s.mlp == 0) s.mlp = 4 * s.channels;
}

AttentionShape Maker::grouped_attention() const {
  if (s.kv_heads < s.heads) return attention();
  const int64_t kv_heads = ceil_div(s.heads, 3);
  return {3 * kv_heads, kv_heads, s.head_size};
}

int64_t Maker::inputs(Projection layer) const {
  if (layer == Projection::kProj) return attention().query_width();
  return layer == Projection::kDown ? s.mlp : s.channels;
}

int64_t Maker::outputs(Projection layer) const {
  if (layer == Projection::kQkv) return attention().qkv_width();
  return layer == Projection::kUp ? s.mlp : s.channels;
}

Tensor Maker::blank(const Shape& shape, std::optional<DType> dtype) const {
  return executor_.allocate(shape, dtype.value_or(s.dtype));
}

Tensor Maker::upload(const Tensor& host) const {
  Tensor tensor = blank(host.shape(), host.dtype());
  executor_.upload(host, tensor);
  return tensor;
}

Tensor Maker::normal(const Shape& shape, float deviation, float mean, std::optional<DType> dtype) {
  // A large tensor repeats its first values, with a prime period so that no two rows are alike.
  constexpr int64_t kPeriod = 1000003;
  Tensor tensor = blank(shape, dtype);
  const Tensor all = tensor.flat();
  const Tensor first = host_tensor({std::min(kPeriod, all.size())});
  fill_normal(first.as<float>(), first.size(), deviation, next_random());
  for (float& value : elements<float>(first)) value += mean;
  executor_.upload(first, all.slice(0, first.size()));
  for (int64_t done = first.size(); done < all.size(); done *= 2) {
    const int64_t count = std::min(done, all.size() - done);
    executor_.copy(all.slice(0, count), all.slice(done, count));
  }
  return tensor;
}

Tensor Maker::uniform(const Shape& shape) {
  const Random random = next_random();
  const Tensor host = host_tensor(shape);
  uint64_t index = 0;
  for (float& value : elements<float>(host)) value = random.uniform_float(index++);
  return upload(host);
}

Tensor Maker::integers(const Shape& shape, int64_t low, int64_t high, DType dtype) {
  const Tensor host = host_tensor(shape, dtype);
  const Random random = next_random();
  for (int64_t i = 0; i < host.size(); ++i) {
    const int64_t value = low + static_cast<int64_t>(random.bits(i) % (high - low + 1));
    if (dtype == DType::kU8) {
      host.as<uint8_t>()[i] = static_cast<uint8_t>(value);
    } else {
      host.as<int32_t>()[i] = static_cast<int32_t>(value);
    }
  }
  return upload(host);
}

QuantizedWeights Maker::quantized(int64_t count, Quantization format, float scale) {
  const Tensor codes = host_tensor({code_bytes(count, format)}, DType::kU8);
  const Random random = next_random();
  uint64_t index = 0;
  for (uint8_t& code : elements<uint8_t>(codes)) {
    code = static_cast<uint8_t>(random.bits(index++));
    if (format == Quantization::kFp8 && code % 0x80 == 0x7f) --code;
  }
  return {upload(codes), normal({count / kQuantizationBlock}, 0.2F * scale, scale), format};
}

Tensor Maker::counts(int64_t size, int64_t highest) const {
  const Tensor host = host_tensor({size}, DType::kI32);
  for (int32_t& count : elements<int32_t>(host))
    count = static_cast<int32_t>(std::max<int64_t>(highest--, 0));
  return upload(host);
}

Tensor Maker::matrix(int64_t rows, int64_t cols) {
  return normal({rows, cols}, 1 / std::sqrt(static_cast<float>(cols)));
}

Tensor Maker::sequence_starts() {
  const Random random = next_random();
  const Tensor host = host_tensor({s.batch, s.seq}, DType::kI32);
  auto* starts = host.as<int32_t>();
  for (int64_t first = 0; first < host.size();) {
    const int64_t t = first % s.seq;
    const auto length =
        std::min(static_cast<int64_t>(std::pow(s.seq, random.uniform(first))), s.seq - t);
    std::fill_n(starts + first, length, t);
    first += length;
  }
  return upload(host);
}

PagedRows Maker::paged_rows(int64_t run) {
  const Tensor positions = host_tensor({s.batch}, DType::kI32);
  const Tensor tables = host_tensor({s.batch, s.seq / PagedRows::kPageSize + 1}, DType::kI32);
  const int64_t pages = ceil_div(s.batch, run) * tables.cols();
  const Random order = next_random();
  for (int64_t row = 0; row < s.batch; ++row) {
    positions.as<int32_t>()[row] =
        static_cast<int32_t>(std::max<int64_t>(s.seq - 1 - row / run, 0) + row % run);
    for (int64_t i = 0; i < tables.cols(); ++i) {
      tables.as<int32_t>()[row * tables.cols() + i] =
          static_cast<int32_t>(permuted(row / run * tables.cols() + i, pages, order));
    }
  }
  return {upload(positions), upload(tables), pages};
}

Tensor Maker::scale(float factor) const {
  const Tensor host = host_tensor({1, kScaleFloats});
  *static_cast<Fp8Scale*>(host.data()) = {1 / factor, factor};
  return upload(host);
}

Fp8Tensor Maker::cast(const Shape& shape, DType format) {
  return {blank(shape, format), blank({shape[-1], shape.size() / shape[-1]}, format), scale(4),
          normal({1}, 0, 0.5F, DType::kF32)};
}

Fp8Product Maker::product(const Shape& a, int64_t columns, DType format) {
  const float deviation = 256 / std::sqrt(static_cast<float>(std::max<int64_t>(a[-1], 16)));
  return {normal(a, 16, 0, format), scale(16), normal({columns, a[-1]}, deviation, 0, DType::kE4M3),
          scale(256)};
}

}  // namespace kiln::lab
