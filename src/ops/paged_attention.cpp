#include "ops/paged_attention.h"

#include "ops/executor.h"
#include "ops/rope.h"

namespace kiln {
namespace {

bool rope_then_attend(Call& call, const PagedDecodeAttention& op) {
  PagedAttention plain = op.plain;
  if (op.frequencies) {
    plain.qkv = call.scratch(plain.qkv.shape(), plain.qkv.dtype());
    call.executor().copy(op.plain.qkv, plain.qkv);
    call.executor().run(
        Rope{plain.qkv, plain.positions, op.frequencies, plain.shape.without_window(), op.factor});
  }
  call.executor().run(plain);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kUnfused, {variant("unfused", rope_then_attend, {kPassedOn})});
});

}  // namespace
}  // namespace kiln
