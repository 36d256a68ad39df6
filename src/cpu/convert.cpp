#include "ops/convert.h"
#include "core/host_tensor.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool convert(Call& call, const Convert& op) {
  if (!call.dry()) convert_on_host(op.x, op.y);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", convert)});
});

}  // namespace
}  // namespace kiln::cpu
