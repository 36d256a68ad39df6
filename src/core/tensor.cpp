#include "kiln/tensor.h"

#include <utility>

#include "core/check.h"

namespace kiln {
namespace {

struct DTypeFacts {
  std::string_view name;
  std::int64_t bytes;
};
constexpr std::array<DTypeFacts, 6> kDTypes{
    {{"fp32", 4}, {"bf16", 2}, {"int32", 4}, {"uint8", 1}, {"e4m3", 1}, {"e5m2", 1}}};

}  // namespace

std::int64_t size_of(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).bytes; }
std::string_view to_string(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).name; }

Shape::Shape(std::initializer_list<std::int64_t> extents) {
  if (extents.size() > kMaxRank) {
    reject("a shape has at most {} axes, not {}", int{kMaxRank}, extents.size());
  }
  // Below 2^60 elements, neither a byte count nor a sum of two overflows.
  std::int64_t room = std::int64_t{1} << 60;
  for (const std::int64_t extent : extents) {
    if (extent < 1) reject("an axis needs a positive extent, not {}", extent);
    room /= extent;
    if (room == 0) reject("an axis of {} takes a tensor past 2^60 elements", extent);
    extents_.at(rank_++) = extent;
  }
}

std::size_t Shape::index_of(int axis) const {
  if (axis >= rank_ || axis < -rank_) fail("a shape of {} axes has no axis {}", rank_, axis);
  return axis < 0 ? axis + rank_ : axis;
}

std::int64_t Shape::operator[](int axis) const { return extents_.at(index_of(axis)); }

std::int64_t Shape::size() const {
  std::int64_t product = rank_ > 0 ? 1 : 0;
  for (int axis = 0; axis < rank_; ++axis) product *= extents_.at(axis);
  return product;
}

Shape Shape::with(int axis, std::int64_t extent) const {
  if (extent < 1) reject("an axis needs a positive extent, not {}", extent);
  Shape changed = *this;
  changed.extents_.at(index_of(axis)) = extent;
  return changed;
}

std::string to_string(const Shape& shape) {
  std::string text = "(";
  for (int axis = 0; axis < shape.rank(); ++axis) {
    text += fmt::format("{}{}", axis > 0 ? ", " : "", shape[axis]);
  }
  return text + ")";
}

Tensor::Tensor(void* data, Shape shape, DType dtype, std::shared_ptr<void> owner)
    : data_(data), shape_(shape), dtype_(dtype), owner_(std::move(owner)) {}

Tensor Tensor::slice(std::int64_t first, std::int64_t count) const {
  return view(first * (bytes() / shape_[0]), shape_.with(0, count), dtype_);
}

Tensor Tensor::reshape(const Shape& shape) const {
  if (shape.size() != size()) fail("cannot reshape {} to {}", to_string(shape_), to_string(shape));
  return {data_, shape, dtype_, owner_};
}

Tensor Tensor::view(std::int64_t byte_offset, const Shape& shape, DType dtype) const {
  const std::int64_t end = byte_offset + shape.size() * size_of(dtype);
  if (byte_offset < 0 || end > bytes()) {
    fail("bytes {} to {} lie outside a tensor of {} bytes", byte_offset, end, bytes());
  }
  return {static_cast<std::byte*>(data_) + byte_offset, shape, dtype, owner_};
}

void Tensor::check_element_size(std::size_t bytes) const {
  if (*this && static_cast<std::int64_t>(bytes) != size_of(dtype_)) {
    fail("a {} tensor {} was read as {}-byte elements", to_string(dtype_), to_string(shape_),
         bytes);
  }
}

}  // namespace kiln
