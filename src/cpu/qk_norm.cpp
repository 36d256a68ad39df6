#include "ops/qk_norm.h"
#include <algorithm>
#include <cmath>
#include <vector>
#include "cpu/rope.h"
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// A stretch of a row that has a norm of its own.
struct Group {
  enum Kind : uint8_t { kQueries, kKeys, kValues };
  Kind kind;
  int64_t in_qkv, in_y, size;
};

/// In the order of rstd. What follows them in y is only copied.
template <class TypedOp>
std::vector<Group> groups_of(const TypedOp& op) {
  const AttentionShape& s = op.shape;
  if (op.spans_heads)
    return {{Group::kQueries, 0, 0, s.query_width()},
            {Group::kKeys, s.query_width(), s.query_width(), s.kv_width()}};
  std::vector<Group> groups;
  for (int64_t head = 0; head < op.layout.normed_heads(s); ++head) {
    const Group::Kind of_kv = head < s.heads + s.kv_heads ? Group::kKeys : Group::kValues;
    groups.push_back({head < s.heads ? Group::kQueries : of_kv, op.layout.column_of(s, head),
                      head * s.head_size, s.head_size});
  }
  return groups;
}

/// Null for the values, which have none.
template <class TypedOp>
const float* weight_of(const TypedOp& op, const Group& group) {
  if (group.kind == Group::kValues) return nullptr;
  return (group.kind == Group::kQueries ? op.q_weight : op.k_weight).template as<float>();
}

int64_t copied_columns(const std::vector<Group>& groups, const AttentionShape& shape) {
  return shape.qkv_width() - groups.back().in_y - groups.back().size;
}

bool qk_norm(Call& call, const QkNorm& op) {
  if (call.dry()) return true;
  const std::vector<Group> groups = groups_of(op);
  const int64_t copied = copied_columns(groups, op.shape);
  const Tensor& source = op.shared ? op.shared : op.qkv;
  for_pieces(op.qkv.rows(), 1, [&](int64_t token, int64_t) {
    const TokenRotation rotation(op.rope, token, op.qkv.shape()[1], false);
    float* rstds = op.rstd.as<float>() + token * op.rstd.cols();
    for (const Group& group : groups) {
      const float* x = op.qkv.as<float>() + token * op.qkv.cols() + group.in_qkv;
      float* y = op.y.as<float>() + token * op.y.cols() + group.in_y;
      const float* weight = weight_of(op, group);
      const float rstd = *rstds++ =
          1 / std::sqrt(dot(x, x, group.size) / static_cast<float>(group.size) + op.epsilon);
      for (int64_t i = 0; i < group.size; ++i)
        y[i] = x[i] * rstd * (weight != nullptr ? weight[i] : 1);
      if (weight != nullptr) rotation.turn(y);
    }
    std::copy_n(source.as<float>() + (token + 1) * source.cols() - copied, copied,
                op.y.as<float>() + (token + 1) * op.y.cols() - copied);
  });
  return true;
}

/// With g = dy · weight: dx = rstd · (g − x · rstd² · mean(g · x)). It leaves dy before RoPE in
/// `unturned`.
void input_grad(const QkNormBackward& op, const std::vector<Group>& groups, int64_t token,
                float* unturned) {
  const TokenRotation rotation(op.rope, token, op.qkv.shape()[1], true);
  const float* rstds = op.rstd.as<float>() + token * op.rstd.cols();
  std::copy_n(op.dy.as<float>() + token * op.dy.cols(), op.dy.cols(), unturned);
  std::vector<float> g;
  for (const Group& group : groups) {
    const float* x = op.qkv.as<float>() + token * op.qkv.cols() + group.in_qkv;
    float* dx = op.dqkv.as<float>() + token * op.qkv.cols() + group.in_qkv;
    float* dy = unturned + group.in_y;
    const float* weight = weight_of(op, group);
    if (weight != nullptr) rotation.turn(dy);
    g.assign(dy, dy + group.size);
    for (int64_t i = 0; i < group.size && weight != nullptr; ++i) g[i] *= weight[i];
    const float rstd = *rstds++;
    const float slope = rstd * rstd * dot(g.data(), x, group.size) / static_cast<float>(group.size);
    const bool adds = group.kind == Group::kValues && op.layout.keys_as_values;
    for (int64_t i = 0; i < group.size; ++i)
      dx[i] = rstd * (g[i] - x[i] * slope) + (adds ? dx[i] : 0);
  }
  const int64_t copied = op.layout.shared_kv ? 0 : copied_columns(groups, op.shape);
  std::copy_n(unturned + op.dy.cols() - copied, copied,
              op.dqkv.as<float>() + (token + 1) * op.qkv.cols() - copied);
}

/// dweight = Σ dy · x · rstd, over all tokens and the groups of one kind.
void weight_grad(const QkNormBackward& op, const std::vector<Group>& groups, const float* unturned,
                 Group::Kind kind) {
  const Tensor& dweight = kind == Group::kQueries ? op.dq_weight : op.dk_weight;
  auto* sums = dweight.as<float>();
  for_pieces(dweight.size(), kColumnPiece, [&](int64_t first, int64_t count) {
    if (!op.accumulate) std::fill_n(sums + first, count, 0.0F);
    const auto* rstds = op.rstd.as<float>();
    for (int64_t token = 0; token < op.qkv.rows(); ++token) {
      const float* dy = unturned + token * op.dy.cols();
      const float* x = op.qkv.as<float>() + token * op.qkv.cols();
      for (const Group& group : groups) {
        const float rstd = *rstds++;
        if (group.kind != kind) continue;
        for (int64_t i = first; i < first + count; ++i)
          sums[i] += dy[group.in_y + i] * x[group.in_qkv + i] * rstd;
      }
    }
  });
}

bool qk_norm_backward(Call& call, const QkNormBackward& op) {
  auto* unturned = call.scratch(op.dy.shape()).as<float>();
  if (call.dry()) return true;
  const std::vector<Group> groups = groups_of(op);
  for_pieces(op.qkv.rows(), 1, [&](int64_t token, int64_t) {
    input_grad(op, groups, token, unturned + token * op.dy.cols());
  });
  weight_grad(op, groups, unturned, Group::kQueries);
  weight_grad(op, groups, unturned, Group::kKeys);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kCpu,
      {variant("cpu", qk_norm,
               {"heads", "kv_heads", "head_size", "epsilon", "spans_heads", "positions",
                "frequencies", "factor", "gated", "normed_values", "keys_as_values", "shared_kv",
                "shared", "no k_weight"}),
       variant("cpu", qk_norm_backward,
               {"heads", "kv_heads", "head_size", "no dq_weight", "no dk_weight", "accumulate",
                "spans_heads", "positions", "frequencies", "factor", "gated", "normed_values",
                "keys_as_values", "shared_kv", "no k_weight"})});
});

}  // namespace
}  // namespace kiln::cpu
