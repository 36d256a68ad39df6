#include "cpu/dot_matmul.h"
#include "cpu/gelu.h"
#include "cpu/layernorm.h"
#include "ops/decode.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool decode_matmul(Call& call, const DecodeMatmul& op) {
  if (op.x.rows() > kMostDecodedRows) return false;
  const DecodeLayer& layer = op.layer;
  const Tensor x = layer.norm_weight ? call.scratch(op.x.shape()) : op.x;
  if (call.dry()) return true;
  if (layer.norm_weight) {
    apply_layernorm({.x = op.x,
                     .branch = op.branch,
                     .weight = layer.norm_weight,
                     .bias = layer.norm_bias,
                     .sum = op.sum,
                     .y = x,
                     .epsilon = layer.epsilon,
                     .rms = layer.rms});
  }
  dot_matmul({x, layer.weight, layer.bias, op.y});
  if (layer.gelu) apply_gelu({op.y, op.y});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kCpu,
      {variant("cpu", decode_matmul,
               {"branch", "sum", "norm_weight", "norm_bias", "bias", "epsilon", "rms", "gelu"})});
});

}  // namespace
}  // namespace kiln::cpu
