#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

namespace kiln {

/// The last two are FP8, with 4 and 5 bits of exponent.
enum class DType : std::uint8_t { kF32, kBF16, kI32, kU8, kE4M3, kE5M2 };

[[nodiscard]] std::int64_t size_of(DType dtype);
[[nodiscard]] std::string_view to_string(DType dtype);

/// The extents of a row-major tensor, outermost first.
class Shape {
 public:
  static constexpr int kMaxRank = 4;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> extents);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] std::int64_t operator[](int axis) const;
  /// The number of elements; 0 for the default shape.
  [[nodiscard]] std::int64_t size() const;
  /// This shape with one extent replaced. Axis -1 is the last.
  [[nodiscard]] Shape with(int axis, std::int64_t extent) const;

  bool operator==(const Shape&) const = default;

 private:
  [[nodiscard]] std::size_t index_of(int axis) const;

  std::array<std::int64_t, kMaxRank> extents_{};
  int rank_ = 0;
};

[[nodiscard]] std::string to_string(const Shape& shape);

/// A contiguous view of host or device memory. Copies are views of the same memory, and the memory
/// lives while a view holds its `owner`. The default tensor is empty and converts to false.
class Tensor {
 public:
  Tensor() = default;
  Tensor(void* data, Shape shape, DType dtype, std::shared_ptr<void> owner = nullptr);

  explicit operator bool() const { return shape_.rank() > 0; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::int64_t size() const { return shape_.size(); }
  [[nodiscard]] std::int64_t bytes() const { return size() * size_of(dtype_); }
  /// Seen as a matrix, the last axis gives the columns and all the others the rows.
  [[nodiscard]] std::int64_t cols() const { return shape_[-1]; }
  [[nodiscard]] std::int64_t rows() const { return size() / cols(); }

  [[nodiscard]] void* data() const { return data_; }
  /// The elements as T, which must have the dtype's size. Null for an empty tensor.
  template <class T>
  [[nodiscard]] T* as() const {
    check_element_size(sizeof(T));
    return static_cast<T*>(data_);
  }

  /// `count` entries of the first axis, from `first`.
  [[nodiscard]] Tensor slice(std::int64_t first, std::int64_t count) const;
  /// The same elements in another shape.
  [[nodiscard]] Tensor reshape(const Shape& shape) const;
  [[nodiscard]] Tensor flat() const { return reshape({size()}); }
  [[nodiscard]] Tensor matrix() const { return reshape({rows(), cols()}); }
  /// Part of this tensor's bytes, as a tensor of any shape and dtype.
  [[nodiscard]] Tensor view(std::int64_t byte_offset, const Shape& shape, DType dtype) const;

 private:
  void check_element_size(std::size_t bytes) const;

  void* data_ = nullptr;
  Shape shape_;
  DType dtype_ = DType::kF32;
  std::shared_ptr<void> owner_;
};

}  // namespace kiln
