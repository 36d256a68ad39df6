#pragma once

// The ops of a frozen linear layer that has a LoRA adapter.

#include "ops/block_diagonal.h"
#include "ops/fp8.h"

namespace kiln {

/// A second product that is added to a matmul's, as a LoRA adapter's is. It has both tensors or
/// neither. `right` lies as the layer's weight does: (outputs, rank) in the forward pass, and
/// (rank, inputs) in the backward pass.
struct LowRankTerm {
  Tensor left{}, right{};

  explicit operator bool() const { return static_cast<bool>(left); }
  auto fields() { return std::array{optional(in("left", left)), optional(in("right", right))}; }
  /// Unfused, it is rounded before the other product is added.
  [[nodiscard]] int roundings() const { return left ? 1 : 0; }
};

/// y = x · weightᵀ + left · rightᵀ + bias, or with `is_gradient` x · weight + left · right.
struct AdaptedMatmul {
  static constexpr std::string_view kName = "adapted_matmul";
  Tensor x, weight;
  LowRankTerm term;
  Tensor bias, y;
  bool is_gradient = false;

  auto fields() {
    return std::array{in("x", x),   in("weight", weight),
                      nested(term), optional(in("bias", bias)),
                      out("y", y),  setting("is_gradient", is_gradient)};
  }
  [[nodiscard]] double flops() const { return matmul_flops(y.size(), x.cols()); }
  [[nodiscard]] int roundings(std::string_view /*output*/) const { return term.roundings(); }
};

/// AdaptedMatmul with its large product in FP8.
struct Fp8AdaptedMatmul {
  static constexpr std::string_view kName = "fp8_adapted_matmul";
  Fp8Product product;
  LowRankTerm term;
  Tensor bias, y;
  bool is_gradient = false;

  auto fields() {
    return std::array{nested(product), nested(term), optional(in("bias", bias)), out("y", y),
                      setting("is_gradient", is_gradient)};
  }
  [[nodiscard]] double flops() const { return product.flops(); }
  [[nodiscard]] int roundings(std::string_view /*output*/) const { return term.roundings(); }
};

/// low_rank = x · aᵀ. The `cast` of x is for the base's matmul, so one read of x can serve both.
struct AdapterForward {
  static constexpr std::string_view kName = "adapter_forward";
  Tensor x, a, low_rank;
  Fp8Tensor cast{};

  auto fields() {
    return std::array{in("x", x), in("a", a), out("low_rank", low_rank), optional(nested(cast))};
  }
  [[nodiscard]] double flops() const { return matmul_flops(a.size(), x.rows()); }
};

/// Back through low_rank · Mᵀ, where M is the op BlockDiagonal's matrix of `b`. Both gradients come
/// from dy, and so does the `cast` for the base's matmul, so one read of it can serve all three. db
/// may be formed on the side stream.
struct AdapterBackward {
  static constexpr std::string_view kName = "adapter_backward";
  Tensor dy, low_rank, b, dlow_rank, db;
  BlockRows places{};
  float factor = 1;
  bool accumulate = false;
  Fp8Tensor cast{};

  auto fields() {
    return std::array{in("dy", dy),
                      in("low_rank", low_rank),
                      in("b", b),
                      out("dlow_rank", dlow_rank),
                      out("db", db, accumulate),
                      setting("places", places),
                      setting("factor", factor != 1),
                      setting("accumulate", accumulate),
                      optional(nested(cast))};
  }
  [[nodiscard]] double flops() const { return 2 * matmul_flops(b.size(), dy.rows()); }
  /// Unfused, M is rounded.
  [[nodiscard]] static int roundings(std::string_view output) {
    return output == "dlow_rank" ? 1 : 0;
  }
};

}  // namespace kiln
