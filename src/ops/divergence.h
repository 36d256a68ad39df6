#pragma once

#include <cmath>
#include "ops/cross_entropy.h"

namespace kiln {

/// How far a student's distribution s is from a teacher's t. With m = (1 − β)s + βt it is
/// β·KL(t‖m) + (1 − β)·KL(s‖m), but KL(t‖s) for β = 0 and KL(s‖t) for β = 1.
struct DivergenceForm {
  float beta = 0;

  /// One token's term of the loss, and u = s · ∂loss/∂s up to a multiple of s. The gradient of its
  /// logit is u − s · Σ u.
  struct Terms {
    float loss, u;
  };
  [[nodiscard]] KILN_HOST_DEVICE Terms of(float log_s, float log_t) const {
    const float s = expf(log_s);
    const float t = expf(log_t);
    const float gap = log_s - log_t;
    if (beta == 0) return {-t * gap, -t};
    if (beta == 1) return {s * gap, s * gap};
    // log(m / max(s, t)), which neither overflows nor loses a small gap.
    const float log_m = log1pf((gap > 0 ? beta : 1 - beta) * expm1f(-fabsf(gap)));
    const float u = (1 - beta) * s * (fminf(gap, 0) - log_m);
    return {u + beta * t * (fminf(-gap, 0) - log_m), u};
  }
};

/// `losses` gets the divergence between the softmax of the first `vocab` of each row's `logits`
/// and that of the teacher's, all in fp32. A row whose target is kNoTarget gets 0, and the others'
/// targets do not matter. `dlogits` gets the gradient of Σ loss_weights · losses. With a `cap`, the
/// student's logits pass through Softcap first, and the gradient back.
struct Divergence {
  static constexpr std::string_view kName = "divergence";
  Tensor logits{}, teacher_logits{}, targets{}, loss_weights{}, losses{}, dlogits{};
  int64_t vocab = 0;
  DivergenceForm form{};
  float cap = 0;

  auto fields() {
    return std::array{in("logits", logits),    in("teacher_logits", teacher_logits),
                      in("targets", targets),  optional(in("loss_weights", loss_weights)),
                      out("losses", losses),   optional(out("dlogits", dlogits)),
                      setting("vocab", vocab), setting("beta", form.beta),
                      setting("cap", cap)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
