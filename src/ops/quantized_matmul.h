#pragma once

#include "ops/dequantize.h"
#include "ops/expert_matmul.h"
#include "ops/matmul.h"

namespace kiln {

/// Matmul, with `weights` in the place of its weight. A row of these is whole blocks.
struct QuantizedMatmul {
  static constexpr std::string_view kName = "quantized_matmul";
  Matmul plain;
  QuantizedWeights weights;

  auto fields() { return std::array{nested(plain), nested(weights)}; }
  [[nodiscard]] double flops() const { return matmul_flops(plain.x.rows(), weights.size()); }
  static int roundings(std::string_view /*output*/) { return 1; }
};

/// The same for the forward pass of ExpertMatmul.
struct QuantizedExpertMatmul {
  static constexpr std::string_view kName = "quantized_expert_matmul";
  ExpertMatmul plain;
  QuantizedWeights weights;

  auto fields() { return std::array{nested(plain), nested(weights)}; }
  [[nodiscard]] double flops() const { return plain.flops(); }
  static int roundings(std::string_view /*output*/) { return 1; }
};

}  // namespace kiln
