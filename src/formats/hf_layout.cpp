#include "formats/hf_layout.h"
#include <fmt/format.h>
#include "core/host_tensor.h"

namespace kiln {
namespace {

/// A stack as (experts, rows, cols), and the strides of those axes in a file.
struct StackLayout {
  int64_t experts, rows, cols;
  int64_t expert_stride, row_stride, col_stride;
  bool interleaved;

  [[nodiscard]] int64_t place_of(int64_t expert, int64_t row, int64_t col) const {
    const int64_t stored_row = interleaved ? 2 * (row % (rows / 2)) + row / (rows / 2) : row;
    return expert * expert_stride + stored_row * row_stride + col * col_stride;
  }
};

StackLayout layout_of(const Parameter& parameter, const HfName& name) {
  const int64_t experts = parameter.experts;
  const int64_t cols = parameter.is_bias() ? 1 : parameter.shape[1];
  const int64_t rows = parameter.shape.size() / experts / cols;
  // PEFT's B is (outputs, rank · experts), with rank j of expert e in column j · experts + e.
  if (parameter.role == Role::kLoraB)
    return {experts, rows, cols, 1, cols * experts, experts, name.interleaved};
  return {experts,
          rows,
          cols,
          rows * cols,
          name.transposed ? 1 : cols,
          name.transposed ? rows : 1,
          name.interleaved};
}

/// It goes by strips of columns, so that a transposed side stays in the cache.
template <class T>
void reorder(const StackLayout& layout, const T* from, T* to, bool to_file) {
  constexpr int64_t kStrip = 64;
#pragma omp parallel for
  for (int64_t expert = 0; expert < layout.experts; ++expert) {
    for (int64_t first = 0; first < layout.cols; first += kStrip) {
      for (int64_t row = 0; row < layout.rows; ++row) {
        int64_t own = (expert * layout.rows + row) * layout.cols + first;
        int64_t stored = layout.place_of(expert, row, first);
        for (int64_t left = std::min(kStrip, layout.cols - first); left > 0;
             --left, ++own, stored += layout.col_stride)
          to[to_file ? stored : own] = from[to_file ? own : stored];
      }
    }
  }
}

Tensor converted(const Tensor& tensor, const Parameter& parameter, const HfName& name,
                 bool to_file) {
  const Shape shape = to_file ? stored_shape(parameter, name) : parameter.shape;
  if (parameter.experts == 0)
    return name.transposed ? transposed(with_dtype(tensor, DType::kF32)) : tensor.reshape(shape);
  if (!name.transposed && !name.interleaved && parameter.role != Role::kLoraB)
    return tensor.reshape(shape);
  Tensor result = host_tensor(shape, tensor.dtype());
  const StackLayout layout = layout_of(parameter, name);
  tensor.dtype() == DType::kBF16
      ? reorder(layout, tensor.as<uint16_t>(), result.as<uint16_t>(), to_file)
      : reorder(layout, tensor.as<float>(), result.as<float>(), to_file);
  return result;
}

}  // namespace

Shape stored_shape(const Parameter& parameter, const HfName& name) {
  const Shape& own = parameter.shape;
  const int64_t experts = parameter.experts;
  if (parameter.role == Role::kConvolution) return {own[0], 1, own[1]};
  if (experts > 0 && parameter.role == Role::kLoraB) return {own[0] / experts, own[1] * experts};
  if (experts > 0 && parameter.is_block_matrix())
    return name.transposed ? Shape{experts, own[1], own[0] / experts}
                           : Shape{experts, own[0] / experts, own[1]};
  return name.transposed ? Shape{own[1], own[0]} : own;
}

Tensor to_stored(const Tensor& tensor, const Parameter& parameter, const HfName& name) {
  return converted(tensor, parameter, name, true);
}

Tensor from_stored(const Tensor& tensor, const Parameter& parameter, const HfName& name) {
  return converted(tensor, parameter, name, false);
}

std::vector<std::string> separate_names(const Parameter& parameter, const std::string& stack) {
  std::vector<std::string> names;
  const auto add = [&](int64_t expert, const char* matrix) {
    names.push_back(
        fmt::format("{}.{}.{}_proj.weight", stack.substr(0, stack.rfind('.')), expert, matrix));
  };
  for (int64_t expert = 0; parameter.is_block_matrix() && expert < parameter.experts; ++expert) {
    if (parameter.role == Role::kMatrix) add(expert, "gate");
    add(expert, parameter.role == Role::kMatrix ? "up" : "down");
  }
  return names;
}

}  // namespace kiln
