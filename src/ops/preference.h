#pragma once

#include <cmath>
#include "ops/op.h"

namespace kiln {

enum class PreferenceKind : uint8_t { kDpo, kIpo, kSimpo, kOrpo, kKto, kSampled };

/// The loss of one pair of answers. `chosen` and `rejected` are their log-probabilities: summed
/// over the tokens for DPO, and averaged for the others. `reference` is the same difference under
/// the model that training started from, for DPO and IPO.
///
/// KTO's pair is one answer with no rival, which is `rejected` if it is undesirable. `kSampled` is
/// GRPO's. Its one answer is `chosen`, and `reference` is the log-probability that the sampler gave
/// it.
struct PreferenceLoss {
  PreferenceKind kind = PreferenceKind::kDpo;
  float beta = 0;
  float margin = 0;  ///< SimPO's γ.

  static constexpr double kLargestRatio = 3;

  struct Terms {
    double loss, dchosen, drejected;
  };

  /// With Δ = chosen − rejected − reference:
  ///   DPO and SimPO   −log σ(βΔ − γ)
  ///   IPO             (Δ − 1/(2β))²
  ///   ORPO            −β · log σ(log odds(chosen) − log odds(rejected)), where odds = p/(1 − p)
  ///   KTO             1 − σ(βΔ)
  ///   GRPO            −e^Δ, or 0 where that ratio is above `kLargestRatio`
  [[nodiscard]] KILN_HOST_DEVICE Terms of(double chosen, double rejected, double reference) const {
    const double delta = chosen - rejected - reference;
    if (kind == PreferenceKind::kSampled) {
      const double ratio = std::exp(delta) > kLargestRatio ? 0 : std::exp(delta);
      return {-ratio, -ratio, ratio};
    }
    if (kind == PreferenceKind::kKto) {
      const double loss = 1 / (1 + std::exp(beta * delta));
      const double slope = beta * loss / (1 + std::exp(-beta * delta));
      return {loss, -slope, slope};
    }
    if (kind == PreferenceKind::kIpo) {
      const double excess = delta - 0.5 / beta;
      return {excess * excess, 2 * excess, -2 * excess};
    }
    if (kind != PreferenceKind::kOrpo) {
      const double logit = beta * delta - margin;
      const double slope = beta / (1 + std::exp(logit));
      return {softplus(-logit), -slope, slope};
    }
    const double logit = delta - std::log(complement(chosen) / complement(rejected));
    const double slope = beta / (1 + std::exp(logit));
    return {beta * softplus(-logit), -slope / complement(chosen), slope / complement(rejected)};
  }

  [[nodiscard]] bool has_reference() const {
    return kind == PreferenceKind::kDpo || kind == PreferenceKind::kIpo;
  }
  [[nodiscard]] auto fields() const {
    return std::array{setting("kind", kind), setting("beta", beta), setting("margin", margin)};
  }

 private:
  KILN_HOST_DEVICE static double softplus(double x) {
    return std::fmax(x, 0.0) + std::log1p(std::exp(-std::fabs(x)));
  }
  /// 1 − p. An answer that is certain to fp32's precision would otherwise have infinite odds.
  KILN_HOST_DEVICE static double complement(double log_p) {
    return std::fmax(-std::expm1(log_p), 0x1p-24);
  }
};

/// Says how the tokens of a packed batch form pairs. Each tensor is (B, T). A pair is its chosen
/// sequence and then its rejected one, in one row.
struct PairPlanes {
  Tensor starts{};  ///< In int32: the place in its row where each token's pair begins.
  /// Each token's factor in its answer's log-probability, with a minus for the rejected one.
  Tensor sides{};
  Tensor references{};  ///< Those of a pair's tokens add up to its `reference`.
  Tensor shares{};      ///< At a pair's first token: its factor in the step's loss.

  explicit operator bool() const { return static_cast<bool>(starts); }
  auto fields() {
    return std::array{in("starts", starts), in("sides", sides), in("references", references),
                      in("shares", shares)};
  }

  /// On the host: one pair's tokens, as places in the whole batch, and its sums.
  struct Pair {
    Span tokens;
    double chosen = 0, rejected = 0, reference = 0;
  };
  /// On the host, from each token's cross-entropy. A row's padding is a pair with no share.
  [[nodiscard]] std::vector<Pair> pairs_in(const Tensor& losses) const;
};

/// weights = base_weights + the derivative of Σ share · (the pair's loss) by each of `losses`, the
/// tokens' cross-entropies. So cross-entropy with these weights has the preference's gradient.
struct PreferenceWeights {
  static constexpr std::string_view kName = "preference_weights";
  Tensor losses, base_weights;
  PairPlanes pairs;
  Tensor weights;
  PreferenceLoss loss;

  auto fields() {
    return std::array{in("losses", losses), in("base_weights", base_weights), nested(pairs),
                      out("weights", weights), nested(loss)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
