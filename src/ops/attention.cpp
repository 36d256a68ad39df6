#include "ops/attention.h"

#include "ops/then_cast.h"

namespace kiln {
namespace {

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kUnfused,
      {variant("unfused",
               then_cast<Fp8AttentionBackward, &AttentionBackward::dqkv, &AttentionBackward::qkv>,
               {kPassedOn})});
});

}  // namespace

}  // namespace kiln
