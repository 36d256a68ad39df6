#include "ops/qk_norm.h"

#include <cmath>

#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// Calls body(index in rstd, first element in qkv, size, weight) for each of a token's groups, and
/// copies its values from `from` to `to`.
template <class TypedOp, class Body>
void for_each_group(const TypedOp& op, const Tensor& from, const Tensor& to, const Body& body) {
  const AttentionShape& s = op.shape;
  const QkNormGroups groups(s, op.spans_heads);
  for_pieces(op.qkv.rows(), 1, [&](int64_t token, int64_t) {
    const int64_t row = token * s.qkv_width();
    for (int64_t group = 0; group < groups.count; ++group) {
      const Tensor& weight = group < groups.queries ? op.q_weight : op.k_weight;
      const Span columns = groups.columns(group);
      body(token * groups.count + group, row + columns.first, columns.count, weight.as<float>());
    }
    const int64_t values = row + s.value_column(0);
    std::copy_n(from.as<float>() + values, s.kv_width(), to.as<float>() + values);
  });
}

bool qk_norm(Call& call, const QkNorm& op) {
  if (call.dry()) return true;
  for_each_group(
      op, op.qkv, op.y, [&](int64_t index, int64_t first, int64_t size, const float* weight) {
        const float* x = op.qkv.as<float>() + first;
        float* y = op.y.as<float>() + first;
        const float rstd = 1 / std::sqrt(dot(x, x, size) / static_cast<float>(size) + op.epsilon);
        for (int64_t i = 0; i < size; ++i) y[i] = x[i] * rstd * weight[i];
        op.rstd.as<float>()[index] = rstd;
      });
  return true;
}

/// dweight = Σ dy · x · rstd, over all tokens and the given groups.
void weight_grad(const QkNormBackward& op, const QkNormGroups& groups, Span chosen,
                 const Tensor& dweight) {
  const AttentionShape& s = op.shape;
  const auto* dy = op.dy.as<float>();
  const auto* x = op.qkv.as<float>();
  const auto* rstd = op.rstd.as<float>();
  auto* sums = dweight.as<float>();
  for_pieces(dweight.size(), kColumnPiece, [&](int64_t first, int64_t count) {
    if (!op.accumulate) std::fill_n(sums + first, count, 0.0F);
    for (int64_t token = 0; token < op.qkv.rows(); ++token) {
      for (int64_t group = chosen.first; group < chosen.end(); ++group) {
        const int64_t at = token * s.qkv_width() + groups.columns(group).first;
        const float scale = rstd[token * groups.count + group];
        for (int64_t i = first; i < first + count; ++i) sums[i] += dy[at + i] * x[at + i] * scale;
      }
    }
  });
}

/// With g = dy · weight: dx = rstd · (g − x · rstd² · mean(g · x)).
bool qk_norm_backward(Call& call, const QkNormBackward& op) {
  if (call.dry()) return true;
  for_each_group(op, op.dy, op.dqkv,
                 [&](int64_t index, int64_t first, int64_t size, const float* weight) {
                   const float* x = op.qkv.as<float>() + first;
                   const float* dy = op.dy.as<float>() + first;
                   float* dx = op.dqkv.as<float>() + first;
                   const float rstd = op.rstd.as<float>()[index];
                   for (int64_t i = 0; i < size; ++i) dx[i] = dy[i] * weight[i];
                   const float slope = rstd * rstd * dot(dx, x, size) / static_cast<float>(size);
                   for (int64_t i = 0; i < size; ++i) dx[i] = rstd * (dx[i] - x[i] * slope);
                 });
  const QkNormGroups groups(op.shape, op.spans_heads);
  weight_grad(op, groups, {0, groups.queries}, op.dq_weight);
  weight_grad(op, groups, {groups.queries, groups.count - groups.queries}, op.dk_weight);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", qk_norm,
                                      {"heads", "kv_heads", "head_size", "epsilon", "spans_heads"}),
                              variant("cpu", qk_norm_backward,
                                      {"heads", "kv_heads", "head_size", "no dq_weight",
                                       "no dk_weight", "accumulate", "spans_heads"})});
});

}  // namespace
}  // namespace kiln::cpu
