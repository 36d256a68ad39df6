#pragma once

// The ops that turn gradients into new weights.

#include "ops/operand.h"

namespace kiln {

/// norm (one fp32) = √(Σ x²)
struct GlobalNorm {
  static constexpr std::string_view kName = "global_norm";
  Tensor x, norm;
  Operands operands() { return {in("x", x), out("norm", norm)}; }
};

struct AdamWSettings {
  float beta1 = 0.9F;
  float beta2 = 0.95F;
  float epsilon = 1e-8F;
  float weight_decay = 0.1F;
  float clip = 1;  ///< The largest gradient norm; 0 turns clipping off.

  [[nodiscard]] KILN_HOST_DEVICE float gradient_scale(float norm) const {
    return clip > 0 && norm > clip ? clip / norm : 1.0F;
  }
};

/// Parameters start on multiples of this many elements, so one flag can speak for such a granule.
inline constexpr int64_t kParameterGranule = 128;

/// One AdamW step on the flat fp32 `master`, with `grad` clipped by its `norm`. Weight decay
/// applies to the granules flagged in `decays`. `rounded` (optional) gets the new weights, rounded
/// stochastically to bf16. If the norm is not finite, nothing changes.
struct AdamW {
  static constexpr std::string_view kName = "adamw";
  Tensor grad, norm, decays, m, v, master, rounded;
  AdamWSettings settings{};
  const StepClock* clock = nullptr;
  Operands operands() {
    return {in("grad", grad),       in("norm", norm),  in("decays", decays),
            out("m", m, true),      out("v", v, true), out("master", master, true),
            out("rounded", rounded)};
  }
};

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
  Operands operands() {
    return {in("grad", grad), in("norm", norm), out("m", m, true), out("master", master, true),
            out("rounded", rounded, true)};
  }
};

/// The steps that a z-score is taken over.
inline constexpr int64_t kOutlierWindow = 128;

/// The largest z-scores that a step may have and still be applied. 0 means no limit.
struct OutlierLimits {
  float loss = 0;
  float norm = 0;
};

/// Decides whether a step is applied. The mean of `losses` and the `norm`, if both are finite,
/// enter the rings in `windows` (2, kScreenWindow) at `seen` (one int32), which then grows by 1.
/// `z` gets their z-scores within the rings, or NaN unless these were full before. `admitted` (one
/// fp32) is the norm, or NaN for a step that is not finite or is over a limit.
struct OutlierCheck {
  static constexpr std::string_view kName = "screen";
  Tensor losses, norm, windows, seen, z, admitted;
  OutlierLimits limits{};
  Operands operands() {
    return {in("losses", losses),    in("norm", norm), out("windows", windows, true),
            out("seen", seen, true), out("z", z),      out("admitted", admitted)};
  }
};

}  // namespace kiln
