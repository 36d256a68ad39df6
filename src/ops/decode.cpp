#include "ops/decode.h"

#include "ops/executor.h"
#include "ops/gate.h"
#include "ops/gelu.h"
#include "ops/matmul.h"
#include "ops/mixed_adapters.h"
#include "ops/norm.h"
#include "ops/norm_add.h"
#include "ops/paged_attention.h"
#include "ops/quantized_matmul.h"
#include "ops/swiglu.h"

namespace kiln {
namespace {

/// Writes the adapter's term to y.
void adapter_term(Call& call, const DecodeMatmul& op) {
  Executor& executor = call.executor();
  const DecodeAdapter& adapter = op.adapter;
  const Tensor low_rank = call.scratch(op.x.shape().with(-1, adapter.a.rows()), op.x.dtype());
  executor.run(Matmul{op.x, adapter.a, {}, low_rank});
  if (adapter.adapters) executor.run(KeepOwnColumns{adapter.adapters, adapter.owners, low_rank});
  Tensor b = adapter.b;
  if (adapter.places) {
    b = call.scratch({op.outputs(), low_rank.cols()}, b.dtype());
    executor.run(BlockDiagonal{adapter.b, b, adapter.places, adapter.scale});
  }
  executor.run(Matmul{low_rank, b, {}, op.y});
}

void linear_part(Call& call, const DecodeMatmul& op) {
  Executor& executor = call.executor();
  if (op.adapter) adapter_term(call, op);
  Matmul base{op.x, op.layer.weight, op.layer.bias, op.y, static_cast<bool>(op.adapter)};
  if (op.quantized && op.x.cols() % kQuantizationBlock == 0) {
    executor.run(QuantizedMatmul{base, op.quantized});
    return;
  }
  if (op.quantized) {
    base.weight = call.scratch({op.outputs(), op.x.cols()}, op.quantized.scales.dtype());
    executor.run(Dequantize{op.quantized, base.weight});
  }
  executor.run(base);
}

/// Takes one part off the op, so that a kernel may still fuse the others.
bool decode_matmul(Call& call, const DecodeMatmul& op) {
  Executor& executor = call.executor();
  const DecodeLayer& layer = op.layer;
  const auto scratch_for = [&](int64_t cols) {
    return call.scratch(op.y.shape().with(-1, cols), op.y.dtype());
  };
  DecodeMatmul rest = op;
  if (const BranchNorm& norm = op.branch_norm) {
    executor.run(NormAdd{op.branch, op.x, norm.weight, norm.multiplier, op.sum,
                         call.scratch({op.x.rows()}), norm.epsilon});
    rest.x = op.sum;
    rest.branch = rest.sum = {};
    rest.branch_norm = {};
    executor.run(rest);
  } else if (layer.norm_weight) {
    const Shape per_row{op.x.rows()};
    rest.x = call.scratch(op.x.shape(), op.x.dtype());
    executor.run(LayerNorm{.x = op.x,
                           .branch = op.branch,
                           .weight = layer.norm_weight,
                           .bias = layer.norm_bias,
                           .sum = op.sum,
                           .y = rest.x,
                           .mean = layer.rms ? Tensor() : call.scratch(per_row),
                           .rstd = call.scratch(per_row),
                           .epsilon = layer.epsilon,
                           .rms = layer.rms});
    rest.branch = rest.sum = {};
    rest.layer = {
        .weight = layer.weight, .bias = layer.bias, .gelu = layer.gelu, .gated = layer.gated};
    executor.run(rest);
  } else if (!layer.gelu && !layer.gated) {
    linear_part(call, op);
  } else if (!layer.gated && !op.factors && !op.quantized && !op.adapter) {
    executor.run(MatmulGelu{op.x, layer.weight, layer.bias, scratch_for(op.outputs()), op.y});
  } else {
    const Tensor pre = scratch_for(op.outputs());
    executor.run(op.linear_part(op.x, pre));
    if (op.factors) {
      executor.run(Gate{pre, op.factors, op.y, {}, {op.first_factor, op.y.cols(), 0}, true});
    } else {
      layer.gated ? executor.run(Swiglu{pre, op.y, layer.gelu}) : executor.run(Gelu{pre, op.y});
    }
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
  return in_tier(Tier::kUnfused, {variant("unfused", decode_matmul, {kPassedOn}),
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
      if (!follows || matmul->layer.gated || matmul->branch_norm || matmul->factors ||
          matmul->quantized || matmul->adapter)
        return {};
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
