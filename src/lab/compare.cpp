#include "lab/compare.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/fp8.h"
#include "ops/fp8.h"

namespace kiln::lab {
namespace {

constexpr double kBf16Roundoff = 0x1p-8;
constexpr double kFp32Roundoff = 0x1p-24;

struct ElementError {
  double error;
  double squared;  ///< What counts towards the RMSE.
  bool mismatch;
};

/// A NaN gets an infinite error, since std::max would drop a NaN, and a check of it would then
/// pass.
constexpr ElementError kNotFinite{INFINITY, INFINITY, true};

/// `judge_row(expected row)` returns a function from (|a − e|, |e|) to an ElementError.
template <class JudgeRow>
Comparison compare(const Tensor& actual, const Tensor& expected, const JudgeRow& judge_row) {
  if (actual.size() != expected.size()) {
    fail("cannot compare {} with {}", to_string(actual.shape()), to_string(expected.shape()));
  }
  const auto* a = actual.as<float>();
  const auto* e = expected.as<float>();
  // A long vector has no rows of its own. Pieces of it serve, and let threads share the work.
  const int64_t count = expected.size();
  const int64_t cols = std::min<int64_t>(expected.cols(), 65536);
  int64_t mismatches = 0;
  double largest = 0;
  double squares = 0;
#pragma omp parallel for reduction(+ : mismatches, squares) \
    reduction(max : largest) if (count > 65536)
  for (int64_t first = 0; first < count; first += cols) {
    const int64_t end = std::min(first + cols, count);
    const auto judge = judge_row(e + first, e + end);
    for (int64_t i = first; i < end; ++i) {
      const ElementError element =
          std::isfinite(a[i]) && std::isfinite(e[i])
              ? judge(std::abs(double{a[i]} - e[i]), std::abs(double{e[i]}))
              : kNotFinite;
      mismatches += element.mismatch ? 1 : 0;
      largest = std::max(largest, element.error);
      squares += element.squared;
    }
  }
  return {mismatches, largest, std::sqrt(squares / static_cast<double>(count)), mismatches == 0};
}

/// The tensor cores cut each term of an FP8 sum to 14 bits, for as long as the sum stays in them.
double fp8_summation(int64_t terms) {
  return 0x1p-13 * std::sqrt(terms <= Fp8Product::kLongestQuickSum ? terms : 128);
}

}  // namespace

double rms_of(const Tensor& tensor) {
  const auto* values = tensor.as<float>();
  const int64_t count = tensor.size();
  double squares = 0;
#pragma omp parallel for reduction(+ : squares) if (count > 65536)
  for (int64_t i = 0; i < count; ++i) {
    if (std::isfinite(values[i])) squares += double{values[i]} * values[i];
  }
  return std::sqrt(squares / static_cast<double>(count));
}

void Comparison::merge(const Comparison& other) {
  mismatches += other.mismatches;
  max_error = std::max(max_error, other.max_error);
  rmse = std::max(rmse, other.rmse);
  passed = passed && other.passed;
}

Comparison compare_as_recorded(const Tensor& actual, const Tensor& expected) {
  Comparison result = compare(actual, expected, [](const float*, const float*) {
    return [](double difference, double magnitude) {
      const double error = difference / std::max(1.0, magnitude);
      return ElementError{error, error * error, error > 0.05};
    };
  });
  result.passed = result.passed && result.rmse <= 0.001;
  return result;
}

Comparison compare_within(const Tensor& actual, const Tensor& expected, double absolute,
                          double relative) {
  return compare(actual, expected, [&](const float*, const float*) {
    return [&](double error, double magnitude) {
      return ElementError{error, error * error, error > absolute + relative * magnitude};
    };
  });
}

Comparison compare_to_scale(const Tensor& actual, const Tensor& expected, double tolerance) {
  const double rms = std::max(rms_of(expected), 1e-37);  // Near the smallest normal fp32.
  Comparison result = compare(actual, expected, [&](const float* row, const float* end) {
    double scale = rms;
    for (; row != end; ++row) scale = std::max(scale, std::abs(double{*row}));
    return [=](double difference, double /*magnitude*/) {
      return ElementError{difference / scale, difference * difference / (rms * rms),
                          difference > 2 * tolerance * scale};
    };
  });
  result.passed = result.passed && result.rmse <= tolerance;
  return result;
}

double tolerance_for(Op op, std::string_view output, std::string_view variant) {
  bool works_in_bf16 = false;
  bool stores_bf16 = false;
  int64_t longest = 1;
  double from_fp8 = 0;
  for (const Operand& operand : op.operands()) {
    const Tensor& tensor = *operand.tensor;
    const bool bf16 = tensor.dtype() == DType::kBF16;
    works_in_bf16 = works_in_bf16 || bf16;
    stores_bf16 = stores_bf16 || (bf16 && operand.name == output);
    longest = std::max({longest, tensor.rows(), tensor.cols()});
    if (!is_fp8(tensor.dtype())) continue;
    if (operand.name == output)
      from_fp8 += std::ldexp(0.5, -Fp8Format::of(tensor.dtype()).fraction_bits);
    if (operand.name == "a") from_fp8 += fp8_summation(tensor.cols());
  }
  // An fp32 sum of n terms errs by about √n roundoffs. No thread adds more than 65536 in a row.
  // Up to four sums follow each other in an op, and the reference errs as much again.
  const double summation = 8 * kFp32Roundoff * std::sqrt(std::clamp<int64_t>(longest, 16, 65536));
  const int roundings = (works_in_bf16 ? op.roundings(output, variant) : 0) + (stores_bf16 ? 1 : 0);
  return summation + roundings * kBf16Roundoff + from_fp8;
}

}  // namespace kiln::lab
