#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "ops/adamw.h"
#include "ops/gemm.h"
#include "ops/variant.h"

namespace kiln {

struct MuonSettings {
  float momentum = 0.95F;
  float rate_factor = 1;  ///< Its learning rate, as a multiple of AdamW's.
};

/// One Muon step on a matrix in each of several layers. The tensors are (layers, ·), and the matrix
/// lies at `offset` in each of their rows. With g the clipped gradient:
///
///   m ← μ·m + (1 − μ)·g
///   master ← master − lr · (weight decay · master + 0.2·√max(rows, cols) · O(μ·m + (1 − μ)·g))
///
/// O is five Newton-Schulz steps in the working precision, which bring a matrix's singular values
/// near 1. The factor before it gives the update the size of AdamW's, so one rate suits both.
/// `norm`, `rounded` and the clipping are as for AdamW, but the working precision is `rounded`'s.
struct Muon {
  static constexpr std::string_view kName = "muon";
  Tensor grad, norm, m, master, rounded;
  int64_t offset = 0, rows = 0, cols = 0;
  MuonSettings settings{};
  AdamWSettings shared{};  ///< For the weight decay and the clipping.
  const StepClock* clock = nullptr;

  auto fields() {
    return std::array{in("grad", grad),
                      in("norm", norm),
                      out("m", m, true),
                      out("master", master, true),
                      optional(out("rounded", rounded, true)),
                      setting("offset", offset),
                      setting("rows", rows),
                      setting("cols", cols),
                      setting("settings", true),
                      setting("shared", true),
                      setting("clock", clock)};
  }
  /// Each of the five steps has two products with the matrix, and one of two squares.
  [[nodiscard]] double flops() const {
    const int64_t side = std::min(rows, cols);
    return 5 * matmul_flops(master.rows() * side, 2 * rows * cols + side * side);
  }
  /// The direction is rounded twice, and so are three products in each of the five steps.
  static int roundings(std::string_view output) {
    if (output == "m") return 0;
    return output == "master" ? 17 : 18;
  }
};

/// Muon's arithmetic for one step, shared by the back ends.
struct MuonRule {
  /// A direction is divided by its norm, or by this if that is less.
  static constexpr float kSmallestNorm = 1e-7F;

  float step_size = 0;
  float shrink = 0;
  Random rounding;

  static MuonRule at(const Muon& op) {
    const float rate = op.clock->learning_rate * op.settings.rate_factor;
    return {rate * 0.2F * std::sqrt(static_cast<float>(std::max(op.rows, op.cols))),
            rate * op.shared.weight_decay,
            Random(op.clock->seed, Purpose::kRounding, op.clock->step, 1)};
  }

  /// Returns the direction to orthogonalise, which looks ahead as in Nesterov's method.
  KILN_HOST_DEVICE static float advance(float& m, float gradient, float momentum) {
    m = momentum * m + (1 - momentum) * gradient;
    return momentum * m + (1 - momentum) * gradient;
  }

  [[nodiscard]] KILN_HOST_DEVICE float updated(float weight, float direction) const {
    return weight - (step_size * direction + shrink * weight);
  }
};

/// Newton-Schulz steps on each matrix of x (layers, rows, cols), whose singular values must be at
/// most 1: X ← a·X + (b·G + c·G²)·X with G = X·Xᵀ, or the same from the right if that makes G
/// smaller. The coefficients are Keller Jordan's. They trade convergence for a steep start, and
/// leave most values between 0.7 and 1.2. Returns the result, which may be in other memory.
template <class Multiply>
Tensor orthogonalise(Call& call, Tensor x, const Multiply& multiply) {
  constexpr int kSteps = 5;
  constexpr float kA = 3.4445F;
  constexpr float kB = -4.7750F;
  constexpr float kC = 2.0315F;
  const int64_t layers = x.shape()[0];
  const bool tall = x.shape()[1] > x.cols();
  const int64_t side = std::min(x.shape()[1], x.cols());
  const Tensor gram = call.scratch({layers, side, side}, x.dtype());
  const Tensor polynomial = call.scratch(gram.shape(), x.dtype());
  Tensor next = call.scratch(x.shape(), x.dtype());
  for (int step = 0; step < kSteps; ++step) {
    multiply(Gemm{.a = x,
                  .b = x,
                  .out = gram,
                  .a_transposed = tall,
                  .b_transposed = !tall,
                  .batches = layers});
    multiply(Gemm{.a = gram,
                  .b = gram,
                  .out = polynomial,
                  .b_transposed = true,  // It is symmetric, so either way would do.
                  .batches = layers,
                  .factor = kC,
                  .addend = gram,
                  .addend_factor = kB});
    multiply(Gemm{.a = tall ? x : polynomial,
                  .b = tall ? polynomial : x,
                  .out = next,
                  .b_transposed = tall,
                  .batches = layers,
                  .addend = x,
                  .addend_factor = kA});
    std::swap(x, next);
  }
  return x;
}

}  // namespace kiln
