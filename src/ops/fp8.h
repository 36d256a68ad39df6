#pragma once

// The ops of training in FP8. A tensor is cast with a factor that was chosen beforehand, from the
// largest magnitudes (amax) of earlier steps, so the kernel that makes a tensor can cast it at
// once.

#include <cmath>

#include "ops/op.h"
#include "ops/step_clock.h"

namespace kiln {

/// What is kept for each tensor that is cast. An op's `scale` is one of these, as four fp32.
struct Fp8Scale {
  float inverse = 1;       ///< This comes first, since cuBLASLt wants it aligned.
  float factor = 1;        ///< A power of two, which rounds nothing, except after Fp8Dither.
  float amax_history = 0;  ///< The largest magnitude of recent steps, which fades with each step.
  float unused = 0;
};
inline constexpr int64_t kScaleFloats = sizeof(Fp8Scale) / sizeof(float);

/// Hopper's matmuls leave a thread rows i and i + 8 of each 16, and a sum over rows may go in any
/// order. So a transposed activation has those side by side: 0, 8, 1, 9 and so on. Rows after the
/// last whole 16 stay in place.
KILN_HOST_DEVICE constexpr int64_t interleaved_place(int64_t row, int64_t rows) {
  return row >= rows / 16 * 16 ? row : row / 16 * 16 + row % 8 * 2 + row % 16 / 8;
}

/// A matrix times its scale's factor, rounded to FP8, or to the largest value if it is beyond that.
/// FP8 matmuls sum only along rows, so `rows` has the matrix and `columns` its transpose. `amax`
/// (one fp32) rises to the largest magnitude before scaling.
struct Fp8Tensor {
  Tensor rows, columns, scale, amax;
  bool interleaved = true;  ///< See `interleaved_place`.

  explicit operator bool() const { return static_cast<bool>(scale); }
  auto fields() {
    return std::array{out("rows", rows), out("columns", columns), in("scale", scale),
                      out("amax", amax, true), setting("in order", !interleaved)};
  }
  /// Whether an op's output is one of these tensors.
  static bool has(std::string_view output) {
    return output == "rows" || output == "columns" || output == "amax";
  }
};

/// a · bᵀ, with both scales undone. b is E4M3.
struct Fp8Product {
  Tensor a, a_scale, b, b_scale;

  /// The tensor cores add FP8 products in only 14 bits. A sum longer than this moves to fp32 after
  /// each 128 terms.
  static constexpr int64_t kLongestQuickSum = 8192;

  auto fields() {
    return std::array{in("a", a), in("a_scale", a_scale), in("b", b), in("b_scale", b_scale)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(a.size(), b.rows()); }
};

/// Casts x. Either of the two layouts may be left out, or both, to find `amax` alone.
struct Fp8Cast {
  static constexpr std::string_view kName = "fp8_cast";
  Tensor x;
  Fp8Tensor cast;

  auto fields() { return std::array{in("x", x), nested(cast)}; }
  static double flops() { return 0; }
};

class Executor;

/// Casts x by a scale that it finds first, at the cost of reading x twice.
void cast_with_own_scale(Executor& executor, const Tensor& x, const Fp8Tensor& cast);

/// y = product + bias. It serves the forward pass and both gradients.
struct Fp8Matmul {
  static constexpr std::string_view kName = "fp8_matmul";
  Fp8Product product;
  Tensor bias, y;
  bool accumulate = false;

  auto fields() {
    return std::array{nested(product), optional(in("bias", bias)), out("y", y, accumulate),
                      setting("accumulate", accumulate)};
  }
  [[nodiscard]] double flops() const { return product.flops(); }
};

/// For each of the S `scales`: history ← max(keep · history, the finite values in its column of
/// `amax`), which is (ranks, S). Its factor then brings the history into [64, 128), or is 1 if that
/// is 0. That leaves room to grow 3.5 times in E4M3, and 448 times in E5M2.
struct Fp8Rescale {
  static constexpr std::string_view kName = "fp8_rescale";
  Tensor amax, scales;
  float keep = 0;

  auto fields() {
    return std::array{in("amax", amax), out("scales", scales, true), setting("keep", keep)};
  }
  static double flops() { return 0; }
};

/// `result` has `scales` with each factor times 2^−frac(φ · step), where φ is the golden ratio. A
/// matrix that is cast with such a factor gets other rounding errors in each step, which average
/// out. Fine-tuning moves weights far less than FP8's spacing, so the errors would otherwise stay.
/// The model would learn to make up for them, and then do worse with its weights as they are
/// stored.
struct Fp8Dither {
  static constexpr std::string_view kName = "fp8_dither";
  Tensor scales, result;
  const StepClock* clock = nullptr;  ///< Without one, the step is 0.

  auto fields() {
    return std::array{in("scales", scales), out("result", result), setting("clock", clock)};
  }
  static double flops() { return 0; }
  static float multiplier(const StepClock* clock);
  KILN_HOST_DEVICE static Fp8Scale times(const Fp8Scale& scale, float multiplier) {
    return {scale.inverse / multiplier, scale.factor * multiplier, scale.amax_history};
  }
};

/// Fp8Rescale's arithmetic, shared by the back ends.
struct ScaleRule {
  const float* amax;
  Fp8Scale* scales;
  int64_t ranks, count;
  float keep;

  static ScaleRule of(const Fp8Rescale& op) {
    return {op.amax.as<float>(), static_cast<Fp8Scale*>(op.scales.data()), op.amax.rows(),
            op.amax.cols(), op.keep};
  }

  KILN_HOST_DEVICE void apply(int64_t index) const {
    float history = keep * scales[index].amax_history;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const float value = amax[rank * count + index];
      if (std::isfinite(value)) history = fmaxf(history, value);
    }
    // The floor keeps the product of two inverses a normal number.
    const int shift = history > 0 ? 6 - ilogbf(fmaxf(history, 0x1p-54F)) : 0;
    scales[index] = {ldexpf(1, -shift), ldexpf(1, shift), history};
  }
};

}  // namespace kiln
