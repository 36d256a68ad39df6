// The delta rule, a token at a time.
#include <algorithm>
#include <vector>
#include "cpu/bias_grad.h"
#include "cpu/delta_head.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

/// The backward pass keeps the state before every so many tokens, and forms the others again.
constexpr int64_t kStretch = 32;

using State = std::vector<float>;  ///< Sᵀ

/// One value head of one row. Tokens are counted from the row's start.
template <class TypedOp>
struct HeadOfRow {
  [[nodiscard]] int64_t index(int64_t t) const { return batch * op.qkv.shape()[1] + t; }
  [[nodiscard]] bool begins(int64_t t) const { return start_of(op.sequence_starts, index(t)) == t; }
  [[nodiscard]] int64_t in_y(int64_t t) const {
    return index(t) * op.shape.value_width() + head * op.shape.value_size;
  }
  [[nodiscard]] DeltaGates gates(int64_t t) const {
    return gates_of(op, op.x.template as<float>() + index(t) * op.x.cols(), head);
  }
  [[nodiscard]] DeltaToken token(int64_t t) const {
    const float* qkv = op.qkv.template as<float>() + index(t) * op.qkv.cols();
    return {qkv + op.shape.query_column(head), qkv + op.shape.key_column(head),
            qkv + op.shape.value_column(head)};
  }
  void advance(State& state, int64_t t, float* y = nullptr) const {
    if (begins(t)) state.assign(op.shape.value_size * op.shape.key_size, 0);
    apply_delta_rule(op.shape, token(t), gates(t), state.data(), y);
  }

  const TypedOp& op;
  int64_t batch, head;
};

bool delta_rule(Call& call, const DeltaRule& op) {
  if (call.dry()) return true;
  const int64_t heads = op.shape.value_heads;
  for_simd_pieces(op.qkv.shape()[0] * heads, 1, [&](int64_t index, int64_t) {
    const HeadOfRow<DeltaRule> own{op, index / heads, index % heads};
    State state;
    for (int64_t t = 0; t < op.qkv.shape()[1]; ++t)
      own.advance(state, t, op.y.as<float>() + own.in_y(t));
  });
  return true;
}

class HeadBackward {
 public:
  HeadBackward(const DeltaRuleBackward& op, int64_t batch, int64_t head)
      : own_{op, batch, head}, dstate_(op.shape.value_size * op.shape.key_size) {}

  /// It adds to the gradients of the queries and the keys, which other value heads share.
  void run() {
    const int64_t seq = own_.op.qkv.shape()[1];
    std::vector<State> kept;
    State state(dstate_.size());
    for (int64_t t = 0; t < seq; ++t) {
      if (t % kStretch == 0) kept.push_back(state);
      own_.advance(state, t);
    }
    std::vector<State> before(kStretch);
    for (; !kept.empty(); kept.pop_back()) {
      const int64_t first = (std::ssize(kept) - 1) * kStretch;
      const int64_t count = std::min(kStretch, seq - first);
      before[0] = kept.back();
      for (int64_t i = 1; i < count; ++i) own_.advance(before[i] = before[i - 1], first + i - 1);
      for (int64_t i = count - 1; i >= 0; --i) step_back(first + i, before[i]);
    }
  }

  float da_log = 0;
  float ddt_bias = 0;

 private:
  /// Takes `dstate_` from the state after token t to the one `before` it.
  void step_back(int64_t t, const State& before) {
    const DeltaRuleBackward& op = own_.op;
    const DeltaShape& s = op.shape;
    const DeltaToken token = own_.token(t);
    const DeltaGates gates = own_.gates(t);
    const float decay = own_.begins(t) ? 0 : std::exp(gates.g);
    const float* dy = op.dy.as<float>() + own_.in_y(t);
    float* dqkv = op.dqkv.as<float>() + own_.index(t) * s.qkv_width();
    float* dq = dqkv + s.query_column(own_.head);
    float* dk = dqkv + s.key_column(own_.head);
    float dbeta = 0;
    float dg = 0;
    for (int64_t row = 0; row < s.value_size; ++row) {
      const float* old = &before[row * s.key_size];
      float* d = &dstate_[row * s.key_size];
      float stored = 0;
      float dupdate = 0;
#pragma omp simd reduction(+ : stored, dupdate)
      for (int64_t i = 0; i < s.key_size; ++i) {
        d[i] += dy[row] * token.q[i];
        stored += old[i] * token.k[i];
        dupdate += d[i] * token.k[i];
      }
      const float error = token.v[row] - decay * stored;
      const float update = gates.beta * error;
      const float dv = dqkv[s.value_column(own_.head) + row] = gates.beta * dupdate;
      dbeta += dupdate * error;
#pragma omp simd reduction(+ : dg)
      for (int64_t i = 0; i < s.key_size; ++i) {
        dq[i] += dy[row] * (decay * old[i] + update * token.k[i]);
        dk[i] += update * d[i] - dv * decay * old[i];
        d[i] = decay * (d[i] - dv * token.k[i]);
        dg += d[i] * old[i];
      }
    }
    float* dx = op.dx.as<float>() + own_.index(t) * s.width();
    dx[s.b_column(own_.head)] = dbeta * gates.beta * (1 - gates.beta);
    ddt_bias += dx[s.a_column(own_.head)] = dg * gates.dg_da;
    da_log += dg * gates.g;
  }

  HeadOfRow<DeltaRuleBackward> own_;
  State dstate_;
};

bool delta_rule_backward(Call& call, const DeltaRuleBackward& op) {
  const DeltaShape& s = op.shape;
  const Tensor da_log = call.scratch({op.qkv.shape()[0], s.value_heads});
  const Tensor ddt_bias = call.scratch(da_log.shape());
  if (call.dry()) return true;
  std::fill_n(op.dqkv.as<float>(), op.dqkv.size(), 0.0F);
  for_simd_pieces(da_log.size(), s.group(), [&](int64_t first, int64_t count) {
    for (int64_t index = first; index < first + count; ++index) {
      HeadBackward head(op, index / s.value_heads, index % s.value_heads);
      head.run();
      da_log.as<float>()[index] = head.da_log;
      ddt_bias.as<float>()[index] = head.ddt_bias;
    }
  });
  sum_columns({da_log, op.da_log, op.accumulate});
  sum_columns({ddt_bias, op.ddt_bias, op.accumulate});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", delta_rule, {"heads", "head_size", "sequence_starts"}),
                              variant("cpu", delta_rule_backward,
                                      {"heads", "head_size", "sequence_starts", "no da_log",
                                       "no ddt_bias", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cpu
