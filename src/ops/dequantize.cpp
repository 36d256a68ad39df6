#include "ops/dequantize.h"

#include "ops/executor.h"

namespace kiln {
namespace {

bool dequantize_then_cast(Call& call, const Fp8Dequantize& op) {
  Dequantize plain = op.plain;
  if (!plain.y) plain.y = call.scratch(op.shape(), plain.weights.scales.dtype());
  call.executor().run(plain);
  call.executor().run(Fp8Cast{plain.y, op.cast});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kUnfused, {variant("unfused", dequantize_then_cast, {kPassedOn})});
});

}  // namespace
}  // namespace kiln
