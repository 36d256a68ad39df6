#pragma once

// An op is a struct of tensors and settings, declared with its contract in the header of its
// family. Activations are (B, T, ·) in the working precision, and N = B·T. Sums are formed in fp32.
// A parameter's gradient is fp32 or in the working precision, and is left out for a frozen
// parameter. `accumulate` adds to such gradients instead of overwriting them, so that they need no
// zeroing.

#include <any>
#include <concepts>
#include <string>
#include <utility>

#include "ops/field.h"

namespace kiln {

/// What an op's struct must have. It may also have `int roundings(output)`: how often a kernel may
/// round to the working precision on the way to that output, before the rounding that stores it.
/// If its variants differ in that, it takes the variant's name as a second argument.
template <class T>
concept OpStruct = requires(T op) {
  { T::kName } -> std::convertible_to<std::string_view>;
  { op.fields() };
  { op.flops() } -> std::convertible_to<double>;  // Of its matmuls only.
};

/// A tensor of an op. The members of a list share a name.
struct Operand {
  std::string_view name;
  Tensor* tensor;
  Access access;
};
using Operands = std::vector<Operand>;

/// A copy of any op's struct. No file lists the ops, so a new one rebuilds only its own users.
class Op {
 public:
  template <OpStruct T>
  Op(T op) : held_(std::move(op)), type_(&type_of<T>()) {}

  [[nodiscard]] std::string_view name() const { return type_->name; }
  [[nodiscard]] double flops() const { return type_->flops(held_); }
  /// Without a variant, it is the most that any of them needs.
  [[nodiscard]] int roundings(std::string_view output, std::string_view variant = {}) const {
    return type_->roundings(held_, output, variant);
  }

  /// The tensors that are not empty. They point into this op.
  [[nodiscard]] Operands operands();
  /// All that sets this op apart from its plainest form: "NAME" for a value that is set or an
  /// optional tensor that is there, and "no NAME" for any other tensor that is missing.
  [[nodiscard]] std::vector<std::string> settings() const;

  /// Null if this is another op.
  template <OpStruct T>
  [[nodiscard]] T* get_if() {
    return std::any_cast<T>(&held_);
  }
  template <OpStruct T>
  [[nodiscard]] const T* get_if() const {
    return std::any_cast<T>(&held_);
  }
  template <OpStruct T>
  [[nodiscard]] const T& get() const {
    return std::any_cast<const T&>(held_);
  }

 private:
  struct Type {
    std::string_view name;
    Field (*fields)(std::any&);
    double (*flops)(const std::any&);
    int (*roundings)(const std::any&, std::string_view, std::string_view);
  };

  template <class T>
  static int roundings_of(const std::any& held, std::string_view output, std::string_view variant) {
    if constexpr (requires(const T& op) { op.roundings(output, variant); }) {
      return std::any_cast<const T&>(held).roundings(output, variant);
    } else if constexpr (requires(const T& op) { op.roundings(output); }) {
      return std::any_cast<const T&>(held).roundings(output);
    } else {
      return 0;
    }
  }

  template <class T>
  static const Type& type_of() {
    static constexpr Type kType{
        T::kName, [](std::any& held) { return nested(std::any_cast<T&>(held)); },
        [](const std::any& held) -> double { return std::any_cast<const T&>(held).flops(); },
        roundings_of<T>};
    return kType;
  }

  std::any held_;
  const Type* type_;
};

/// The op's name with its operands' dtypes and shapes, for messages.
[[nodiscard]] std::string describe(Op op);

/// The FLOPs of a matmul that has `elements` outputs, each a sum of `terms` products.
[[nodiscard]] inline double matmul_flops(int64_t elements, int64_t terms) {
  return 2 * static_cast<double>(elements) * static_cast<double>(terms);
}

}  // namespace kiln
