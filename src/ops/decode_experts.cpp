#include "ops/decode_experts.h"
#include "ops/executor.h"
#include "ops/expert_matmul.h"

#include "ops/norm.h"

namespace kiln {
namespace {

bool decode_experts(Call& call, const DecodeExperts& op) {
  Executor& executor = call.executor();
  const int64_t tokens = op.x.rows();
  const DType dtype = op.x.dtype();
  const Tensor x = op.norm_weight ? call.scratch(op.x.shape(), dtype) : op.x;
  if (op.norm_weight)
    executor.run(LayerNorm{.x = op.x,
                           .weight = op.norm_weight,
                           .y = x,
                           .rstd = call.scratch({tokens}),
                           .epsilon = op.epsilon,
                           .rms = true});
  const Route route{op.logits, op.rule, call.scratch(op.logits.shape()),
                    call.scratch({tokens, op.picks}, DType::kI32),
                    call.scratch({tokens, op.picks})};
  executor.run(route);
  const Groups groups = Groups::on(executor, op.logits.cols());
  const int64_t rows = groups.rows_for(route.picks.size());
  const GroupPicks order{route.picks, groups.starts, call.scratch(route.picks.shape(), DType::kI32),
                         call.scratch({rows}, DType::kI32), groups.granule};
  executor.run(order);
  const Tensor wide = call.scratch({rows, x.cols()}, dtype);
  const Tensor pre = call.scratch({rows, 2 * op.down.cols()}, dtype);
  const Tensor hidden = call.scratch({rows, op.down.cols()}, dtype);
  executor.run(GatherRows{x, order.sources, wide, op.picks});
  executor.run(ExpertMatmul{wide, op.up, {}, groups, pre});
  executor.run(
      ExpertActivation{{pre, op.up_bias, route.picks, route.gates, order.sources, op.glu}, hidden});
  executor.run(ExpertMatmul{hidden, op.down, {}, groups, wide});
  executor.run(CombineRows{wide, order.places, op.addend, op.y,
                           GatedBias::of(op.down_bias, route.picks, route.gates)});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kUnfused, {variant("unfused", decode_experts, {kPassedOn})});
});

}  // namespace
}  // namespace kiln
