#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include <numbers>
#include "lab/float64/reference.h"
#include "ops/fp8.h"

namespace kiln::lab::float64 {

inline int64_t whole(double value) { return static_cast<int64_t>(value); }
inline double real(int64_t value) { return static_cast<double>(value); }

/// A stored matrix of `cols` columns, or its transpose.
struct Matrix {
  const Vector& values;
  int64_t cols;
  bool transposed;
};
inline Matrix plain(const Vector& values, int64_t cols) { return {values, cols, false}; }
inline Matrix flipped(const Vector& values, int64_t cols) { return {values, cols, true}; }

/// out (m, n) += a (m, depth) · b (depth, n)
void add_product(Vector& out, int64_t n, int64_t depth, const Matrix& a, const Matrix& b);

inline void add_linear(Vector& y, const Vector& x, const Vector& weight, const Vector& bias,
                       int64_t inputs) {
  const int64_t outputs = std::ssize(weight) / inputs;
  add_product(y, outputs, inputs, plain(x, inputs), flipped(weight, inputs));
  for (int64_t i = 0; i < std::ssize(y) && !bias.empty(); ++i) y[i] += bias[i % outputs];
}
inline void add_input_grad(Vector& dx, const Vector& dy, const Vector& weight,
                           const Tensor& shape) {
  add_product(dx, shape.cols(), shape.rows(), plain(dy, shape.rows()), plain(weight, shape.cols()));
}
inline void add_weight_grad(Vector& dweight, const Vector& dy, const Vector& x,
                            const Tensor& shape) {
  add_product(dweight, shape.cols(), std::ssize(x) / shape.cols(), flipped(dy, shape.rows()),
              plain(x, shape.cols()));
}
inline void add_column_sums(Vector& sums, const Vector& matrix) {
  for (std::size_t i = 0; i < matrix.size() && !sums.empty(); ++i)
    sums[i % sums.size()] += matrix[i];
}

inline double log_sum_exp(const double* x, int64_t count) {
  const double largest = *std::max_element(x, x + count);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += std::exp(x[i] - largest);
  return largest + std::log(sum);
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }
inline double silu_slope(double x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

inline double gelu_argument(double x) {
  return std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
}
inline double gelu(double x) { return x * (1 + std::tanh(gelu_argument(x))) / 2; }
inline double gelu_slope(double x) {
  const double inner = std::sqrt(2 / std::numbers::pi) * (1 + 3 * 0.044715 * x * x);
  return (1 + std::tanh(gelu_argument(x)) + x * inner / std::pow(std::cosh(gelu_argument(x)), 2)) /
         2;
}

inline double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// Some rows of a matrix of `cols` columns.
inline Vector rows_of(const Vector& matrix, int64_t cols, Span rows) {
  return {matrix.begin() + rows.first * cols, matrix.begin() + rows.end() * cols};
}

/// The matrix with a bias added to each row, if there is one.
inline Vector biased(Vector matrix, const Vector& bias) {
  for (std::size_t i = 0; i < matrix.size() && !bias.empty(); ++i)
    matrix[i] += bias[i % bias.size()];
  return matrix;
}

inline void fill_cast(const Fp8Tensor& cast, const Vector& x, int64_t cols, Values& v) {
  const int64_t rows = std::ssize(x) / cols;
  Vector& by_rows = v["rows"] = x;
  Vector& by_columns = v["columns"] = x;
  const double factor = v["scale"][1];
  double& amax = v["amax"][0];
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    const int64_t place = cast.interleaved ? interleaved_place(i / cols, rows) : i / cols;
    by_rows[i] = by_columns[i % cols * rows + place] = x[i] * factor;
    amax = std::max(amax, std::abs(x[i]));
  }
}

inline void add_fp8_product(Vector& y, const Fp8Product& product, Values& v) {
  Vector a = v["a"];
  const double factor = v["a_scale"][1] * v["b_scale"][1];
  for (double& value : a) value /= factor;
  add_linear(y, a, v["b"], v["bias"], product.a.cols());
}

}  // namespace kiln::lab::float64
