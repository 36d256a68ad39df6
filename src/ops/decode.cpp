#include "ops/decode.h"

#include "ops/executor.h"
#include "ops/gate.h"
#include "ops/gelu.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "ops/norm_add.h"
#include "ops/paged_attention.h"
#include "ops/swiglu.h"

namespace kiln {
namespace {

bool decode_matmul(Call& call, const DecodeMatmul& op) {
  Executor& executor = call.executor();
  const DecodeLayer& layer = op.layer;
  if (const BranchNorm& norm = op.branch_norm) {
    executor.run(NormAdd{op.branch, op.x, norm.weight, norm.multiplier, op.sum,
                         call.scratch({op.x.rows()}), norm.epsilon});
    executor.run(DecodeMatmul{op.sum, {}, {}, op.y, layer, {}, op.factors, op.first_factor});
  } else if (op.factors) {
    DecodeMatmul gates{op.x, op.branch, op.sum, call.scratch(op.y.shape(), op.y.dtype()), layer};
    gates.layer.gelu = false;
    executor.run(gates);
    executor.run(Gate{gates.y, op.factors, op.y, {}, {op.first_factor, op.y.cols(), 0}, true});
  } else if (layer.norm_weight) {
    const Shape per_row{op.x.rows()};
    const Tensor normed = call.scratch(op.x.shape(), op.x.dtype());
    executor.run(LayerNorm{.x = op.x,
                           .branch = op.branch,
                           .weight = layer.norm_weight,
                           .bias = layer.norm_bias,
                           .sum = op.sum,
                           .y = normed,
                           .mean = layer.rms ? Tensor() : call.scratch(per_row),
                           .rstd = call.scratch(per_row),
                           .epsilon = layer.epsilon,
                           .rms = layer.rms});
    executor.run(DecodeMatmul{
        .x = normed,
        .y = op.y,
        .layer = {
            .weight = layer.weight, .bias = layer.bias, .gelu = layer.gelu, .gated = layer.gated}});
  } else if (layer.gated) {
    const Tensor pre = call.scratch(op.y.shape().with(-1, layer.weight.rows()), op.y.dtype());
    executor.run(
        DecodeMatmul{.x = op.x, .y = pre, .layer = {.weight = layer.weight, .bias = layer.bias}});
    executor.run(Swiglu{pre, op.y, layer.gelu});
  } else if (layer.gelu) {
    executor.run(
        MatmulGelu{op.x, layer.weight, layer.bias, call.scratch(op.y.shape(), op.y.dtype()), op.y});
  } else {
    executor.run(Matmul{op.x, layer.weight, layer.bias, op.y});
  }
  return true;
}

bool decode_model(Call& call, const DecodeModel& op) {
  Executor& executor = call.executor();
  const auto activation = [&](int64_t cols) {
    return executor.allocate(op.x.shape().with(-1, cols), op.x.dtype());
  };
  Tensor stream = op.x;
  Tensor previous;
  for (const DecodeStage& stage : op.stages) {
    DecodeMatmul matmul{.x = previous, .layer = stage.layer};
    if (stage.layer.norm_weight) {
      matmul.x = stream;
      matmul.branch = previous;
      if (previous) stream = matmul.sum = activation(stream.cols());
    }
    previous = matmul.y =
        &stage == &op.stages.back() ? op.logits : activation(stage.layer.weight.rows());
    executor.run(matmul);
    if (!stage.cache) continue;
    previous = activation(stage.shape.query_width());
    if (op.page_tables) {
      executor.run(PagedDecodeAttention{
          {matmul.y, op.positions, op.page_tables, stage.cache, previous, stage.shape}});
    } else {
      executor.run(DecodeAttention{matmul.y, op.positions, stage.cache, previous, stage.shape});
    }
  }
  return true;
}

/// The operands of either kind of attention that a stage can hold.
std::optional<DecodeAttention> attention_in(const Op& op) {
  if (const auto* attention = op.get_if<DecodeAttention>()) return *attention;
  const auto* paged = op.get_if<PagedDecodeAttention>();
  if (paged == nullptr || paged->frequencies) return std::nullopt;
  const PagedAttention& plain = paged->plain;
  return DecodeAttention{plain.qkv, plain.positions, plain.cache,
                         plain.y,   plain.shape,     plain.sinks};
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kUnfused, {variant("unfused", decode_matmul,
                                          {"branch", "sum", "norm_weight", "norm_bias", "bias",
                                           "epsilon", "rms", "gelu", "gated", "branch_weight",
                                           "multiplier", "factors", "first_factor"}),
                                  variant("unfused", decode_model, {kPassedOn})});
});

}  // namespace

std::vector<DecodeStage> stages_of(const std::vector<Op>& ops) {
  std::vector<DecodeStage> stages;
  const void* stream = nullptr;
  const void* previous = nullptr;
  for (const Op& op : ops) {
    if (const auto* matmul = op.get_if<DecodeMatmul>()) {
      if (stages.empty()) stream = matmul->x.data();
      const bool follows = matmul->layer.norm_weight
                               ? matmul->x.data() == stream && matmul->branch.data() == previous
                               : matmul->x.data() == previous;
      if (!follows || matmul->layer.gated || matmul->branch_norm || matmul->factors) return {};
      if (matmul->sum) stream = matmul->sum.data();
      previous = matmul->y.data();
      stages.push_back({matmul->layer});
      continue;
    }
    const std::optional<DecodeAttention> attention = attention_in(op);
    if (!attention || attention->sinks || attention->qkv.data() != previous || stages.back().cache)
      return {};
    previous = attention->y.data();
    stages.back().cache = attention->cache;
    stages.back().shape = attention->shape;
  }
  return stages;
}

}  // namespace kiln
