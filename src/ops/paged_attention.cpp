#include "ops/paged_attention.h"

#include "ops/executor.h"
#include "ops/qk_norm.h"
#include "ops/rope.h"

namespace kiln {
namespace {

bool rope_then_attend(Call& call, const PagedDecodeAttention& op) {
  PagedAttention plain = op.plain;
  if (op.frequencies) plain.qkv = call.scratch(plain.qkv.shape(), plain.qkv.dtype());
  if (const AttentionShape& s = plain.shape; op.q_weight) {
    call.executor().run(QkNorm{op.plain.qkv,
                               op.q_weight,
                               op.k_weight,
                               plain.qkv,
                               call.scratch({plain.qkv.rows(), s.heads + s.kv_heads}),
                               s.without_window(),
                               op.epsilon,
                               false,
                               {plain.positions, op.frequencies, op.factor}});
  } else if (op.frequencies) {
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
