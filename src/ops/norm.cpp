#include "ops/norm.h"

#include "ops/then_cast.h"

namespace kiln {
namespace {

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kUnfused,
      {variant("unfused", then_cast<Fp8LayerNorm, &LayerNorm::y, &LayerNorm::x>, {kPassedOn}),
       variant("unfused",
               then_cast<Fp8LayerNormBackward, &LayerNormBackward::dx, &LayerNormBackward::x>,
               {kPassedOn})});
});

}  // namespace

}  // namespace kiln
