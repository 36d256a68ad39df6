#pragma once

#include "ops/fp8.h"

namespace kiln {

/// A target that is not scored: its loss and its gradient are 0.
inline constexpr int32_t kNoTarget = -1;

/// losses (fp32) = cross-entropy of the first `vocab` logits of each row. With `loss_weights`
/// (fp32, one for each row), the logits are replaced by weight · (softmax − one-hot), and their
/// padding by 0. With a `cap`, the logits pass through Softcap first, and the gradient back.
struct CrossEntropy {
  static constexpr std::string_view kName = "classifier";
  Tensor logits{}, targets{}, loss_weights{}, losses{};
  int64_t vocab = 0;
  float cap = 0;

  auto fields() {
    return std::array{loss_weights ? out("logits", logits, true) : patched("logits", logits),
                      in("targets", targets),
                      optional(in("loss_weights", loss_weights)),
                      out("losses", losses),
                      setting("vocab", vocab),
                      setting("cap", cap)};
  }
  static double flops() { return 0; }
};

/// CrossEntropy on x · weightᵀ, with the gradients of Σ loss_weights · losses. No logits are kept.
/// With a `selector` (weight's rows, n), dweight is selectorᵀ times the weight's gradient, so that
/// a few rows can train for a small part of the cost. Without `loss_weights` and dx, it gives
/// only the losses, and rounds no logit.
struct HeadLoss {
  static constexpr std::string_view kName = "head";
  Tensor x{}, weight{}, targets{}, loss_weights{}, losses{}, dx{}, dweight{};
  int64_t vocab = 0;
  bool accumulate = false;
  Tensor selector{};
  float cap = 0;

  auto fields() {
    return std::array{in("x", x),
                      in("weight", weight),
                      in("targets", targets),
                      in("loss_weights", loss_weights),
                      out("losses", losses),
                      out("dx", dx),
                      out("dweight", dweight, accumulate),
                      setting("vocab", vocab),
                      setting("accumulate", accumulate),
                      optional(in("selector", selector)),
                      setting("cap", cap)};
  }
  [[nodiscard]] double flops() const {
    return (1 + (dx ? 1 : 0) + (dweight && !selector ? 1 : 0)) *
           matmul_flops(x.size(), weight.rows());
  }
  /// The logits are rounded, then their gradient, and then the scaled x.
  static int roundings(std::string_view output) { return output == "losses" ? 1 : 3; }
};

/// HeadLoss, whose two backward matmuls may be in FP8. The losses stay as exact. `transposed` has
/// the weight's columns in E4M3, in order.
struct Fp8HeadLoss {
  static constexpr std::string_view kName = "fp8_head";
  HeadLoss plain;
  Tensor transposed, transposed_scale;

  auto fields() {
    return std::array{nested(plain), in("transposed", transposed),
                      in("transposed_scale", transposed_scale)};
  }
  [[nodiscard]] double flops() const { return plain.flops(); }
  /// A rounding to E5M2 errs as much as 32 to bf16, and one to E4M3 as 16. `unfused` uses no FP8.
  static int roundings(std::string_view output, std::string_view variant) {
    return HeadLoss::roundings(output) + (output == "losses" || variant == "unfused" ? 0 : 32 + 16);
  }
};

class Executor;

/// Fills the op's dx and dweight from the gradient of its logits.
void head_backward(Executor& executor, const HeadLoss& op, Tensor dlogits);

/// How many rows of logits exist at a time. A chunk may have `least_rows` whatever the vocabulary.
[[nodiscard]] int64_t head_chunk_rows(int64_t rows, int64_t padded_vocab, int64_t least_rows = 0);

}  // namespace kiln
