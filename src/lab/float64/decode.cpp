#include "ops/decode.h"

#include "lab/float64/arithmetic.h"
#include "ops/gelu.h"
#include "ops/norm.h"
#include "ops/norm_add.h"
#include "ops/paged_attention.h"
#include "ops/swiglu.h"

namespace kiln::lab::float64 {
namespace {

void add_adapter_term(Vector& y, const Vector& x, const DecodeMatmul& op, Values& v) {
  const DecodeAdapter& adapter = op.adapter;
  const int64_t width = adapter.a.rows();
  Vector low_rank(op.x.rows() * width);
  add_linear(low_rank, x, v["lora_a"], {}, adapter.a.cols());
  for (int64_t i = 0; adapter.adapters && i < std::ssize(low_rank); ++i)
    low_rank[i] *= v["owners"][i % width] == v["adapters"][i / width] ? 1 : 0;
  Values b{{"blocks", v["lora_b"]}, {"matrix", Vector(op.outputs() * width)}};
  if (adapter.places) {
    const Tensor matrix(nullptr, {op.outputs(), width}, adapter.b.dtype());
    apply_in_float64(BlockDiagonal{adapter.b, matrix, adapter.places, adapter.scale}, b);
  }
  add_linear(y, low_rank, b[adapter.places ? "matrix" : "blocks"], {}, width);
}

void add_linear_part(Vector& y, const Vector& x, const DecodeMatmul& op, Values& v) {
  Values expanded{{"codes", v["codes"]}, {"scales", v["scales"]}};
  if (op.quantized) apply_in_float64(Dequantize{op.quantized, {}}, expanded);
  add_linear(y, x, op.quantized ? expanded["y"] : v["weight"], v["bias"],
             std::ssize(x) / op.x.rows());
  if (op.adapter) add_adapter_term(y, x, op, v);
}

void compute_layer(const DecodeMatmul& op, Values& v) {
  const DecodeLayer& layer = op.layer;
  Values norm{{"x", v["x"]},
              {"branch", v["branch"]},
              {"weight", v["norm_weight"]},
              {"bias", v["norm_bias"]},
              {"sum", v["x"]},
              {"y", v["x"]}};
  if (layer.norm_weight)
    apply_in_float64(
        LayerNorm{.x = op.x, .branch = op.branch, .epsilon = layer.epsilon, .rms = layer.rms},
        norm);
  v["sum"] = norm["sum"];
  if (layer.gated) {
    Values swiglu{{"x", Vector(2 * v["y"].size())}};
    add_linear_part(swiglu["x"], norm["y"], op, v);
    apply_in_float64(Swiglu{{}, op.y, layer.gelu}, swiglu);
    v["y"] = swiglu["y"];
    return;
  }
  add_linear_part(v["y"], norm["y"], op, v);
  if (!layer.gelu) return;
  Values gelu{{"x", v["y"]}, {"y", v["y"]}};
  apply_in_float64(Gelu{}, gelu);
  v["y"] = gelu["y"];
  for (int64_t i = 0; op.factors && i < op.y.size(); ++i)
    v["y"][i] *=
        v["factors"][i / op.y.cols() * op.factors.cols() + op.first_factor + i % op.y.cols()];
}

void compute(const DecodeMatmul& op, Values& v) {
  if (!op.branch_norm) {
    compute_layer(op, v);
    return;
  }
  Values add{{"x", v["branch"]},
             {"skip", v["x"]},
             {"weight", v["branch_weight"]},
             {"multiplier", v["multiplier"]},
             {"y", v["x"]},
             {"rstd", Vector(op.x.rows())}};
  apply_in_float64(
      NormAdd{
          .x = op.x, .multiplier = op.branch_norm.multiplier, .epsilon = op.branch_norm.epsilon},
      add);
  Values rest = v;
  rest["x"] = v["sum"] = add["y"];
  rest["branch"] = {};
  DecodeMatmul after = op;
  after.branch = {};
  compute_layer(after, rest);
  v["y"] = rest["y"];
}

void compute(const FillCache& op, Values& v) {
  const int64_t width = op.cache.cols();
  const int64_t seq = op.qkv.shape()[1];
  for (int64_t i = 0; i < op.cache.shape()[0] * seq; ++i) {
    std::copy_n(&v["qkv"][i % op.qkv.rows() * op.qkv.cols() + op.qkv.cols() - width], width,
                &v["cache"][(i / seq * op.cache.shape()[1] + i % seq) * width]);
  }
}

void compute(const DecodeAttention& op, Values& v) {
  const auto [heads, kv_heads, size, window] = op.shape;
  const int64_t width = op.cache.cols();
  for (int64_t row = 0; row < op.cache.shape()[0]; ++row) {
    const int64_t position = whole(v["positions"][row]);
    const double* qkv = &v["qkv"][row * (heads * size + width)];
    double* cache = &v["cache"][row * op.cache.shape()[1] * width];
    std::copy_n(qkv + heads * size, width, cache + position * width);
    for (int64_t head = 0; head < heads; ++head) {
      const double* query = qkv + head * size;
      const double* keys = cache + head * kv_heads / heads * size;
      Vector scores;
      for (int64_t t = 0; t <= position; ++t) {
        const double score =
            std::inner_product(query, query + size, keys + t * width, 0.0) / std::sqrt(size);
        scores.push_back(window == 0 || position - t < window ? score : -HUGE_VAL);
      }
      if (op.sinks) scores.push_back(v["sinks"][head]);
      const double lse = log_sum_exp(scores.data(), std::ssize(scores));
      double* y = &v["y"][(row * heads + head) * size];
      for (int64_t i = 0; i < (position + 1) * size; ++i)
        y[i % size] +=
            std::exp(scores[i / size] - lse) * keys[i / size * width + width / 2 + i % size];
    }
  }
}

void compute(const DecodeModel& op, Values& v) {
  ListReader next(v);
  Vector stream = v["x"];
  Vector previous(stream.size());
  auto cache = v["cache"].begin();
  for (const auto& [layer, stage_cache, shape] : op.stages) {
    if (layer.norm_weight) previous = stream = biased(stream, previous);
    Values matmul{{"x", previous},
                  {"norm_weight", next("norm_weight", layer.norm_weight)},
                  {"norm_bias", next("norm_bias", layer.norm_bias)},
                  {"weight", next("weight", layer.weight)},
                  {"bias", next("bias", layer.bias)},
                  {"y", Vector(op.x.rows() * layer.weight.rows())}};
    compute(DecodeMatmul{.x = op.x, .layer = layer}, matmul);
    previous = matmul["y"];
    if (!stage_cache) continue;
    Values attention{{"qkv", previous},
                     {"positions", v["positions"]},
                     {"page_tables", v["page_tables"]},
                     {"cache", next("cache", stage_cache)},
                     {"y", Vector(op.x.rows() * shape.heads * shape.head_size)}};
    if (op.page_tables) {
      // Only the shapes of these two count.
      const auto rows_of = [&](int64_t cols) {
        return Tensor(nullptr, op.x.shape().with(-1, cols), op.x.dtype());
      };
      apply_in_float64(PagedAttention{rows_of(shape.qkv_width()), op.positions, op.page_tables,
                                      stage_cache, rows_of(shape.query_width()), shape},
                       attention);
    } else {
      compute(DecodeAttention{{}, {}, stage_cache, {}, shape}, attention);
    }
    cache = std::copy(attention["cache"].begin(), attention["cache"].end(), cache);
    previous = attention["y"];
  }
  v["logits"] = previous;
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<DecodeMatmul>(compute), reference<FillCache>(compute),
                     reference<DecodeAttention>(compute), reference<DecodeModel>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
