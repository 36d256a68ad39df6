#pragma once

#include <string>

#include "ops/op.h"

namespace kiln::lab {

struct Comparison {
  int64_t mismatches = 0;
  double max_error = 0;
  double rmse = 0;
  bool passed = true;

  /// The worse of each, for a kernel with several outputs.
  void merge(const Comparison& other);
};

/// Of the finite values in an fp32 host tensor.
[[nodiscard]] double rms_of(const Tensor& tensor);

// All of these take fp32 host tensors. A value that is not finite, on either side, is a mismatch,
// and makes the largest error and the RMSE infinite.

/// The metric of the kernel verification file: error = |a − e| / max(1, |e|). An error above 0.05
/// is a mismatch, and the RMSE may be 0.001.
[[nodiscard]] Comparison compare_as_recorded(const Tensor& actual, const Tensor& expected);

/// An absolute error above `absolute` + `relative` · |e| is a mismatch.
[[nodiscard]] Comparison compare_within(const Tensor& actual, const Tensor& expected,
                                        double absolute, double relative);

/// Rounding errors scale with the terms of a sum, not with what is left after they cancel. So an
/// element's error is taken relative to the largest in its row, or to the tensor's RMS if that is
/// more, and may be twice `tolerance`. The RMSE is relative to that RMS, and may be `tolerance`.
[[nodiscard]] Comparison compare_to_scale(const Tensor& actual, const Tensor& expected,
                                          double tolerance);

/// What the number formats allow for one output of an op, given exact inputs. Without a variant, it
/// serves them all.
[[nodiscard]] double tolerance_for(Op op, std::string_view output, std::string_view variant = {});

}  // namespace kiln::lab
