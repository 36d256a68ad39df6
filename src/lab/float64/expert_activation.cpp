#include "ops/expert_activation.h"
#include "lab/float64/arithmetic.h"
#include "ops/decode_experts.h"
#include "ops/expert_rows.h"
#include "ops/norm.h"

namespace kiln::lab::float64 {
namespace {

/// A Glu is the product of a function of the gate and one of the value.
struct Factor {
  double value, slope;
};

Factor of_gate(const Glu& glu, double gate) {
  if (glu.limit == 0)
    return glu.gelu ? Factor{gelu(gate), gelu_slope(gate)} : Factor{silu(gate), silu_slope(gate)};
  const double kept = std::min<double>(gate, glu.limit);
  return {kept * sigmoid(Glu::kSlope * kept), kept == gate ? silu_slope(Glu::kSlope * gate) : 0};
}

Factor of_value(const Glu& glu, double up) {
  if (glu.limit == 0) return {up, 1};
  const double kept = std::clamp<double>(up, -glu.limit, glu.limit);
  return {kept + 1, kept == up ? 1.0 : 0.0};
}

/// Calls body(pick, index in y, index of the gate in pre, both factors) for each element that is
/// not idle.
template <class Body>
void for_each_element(const ExpertHidden& h, Values& v, const Body& body) {
  const int64_t width = h.pre.cols() / 2;
  for (int64_t row = 0; row < h.pre.rows(); ++row) {
    const int64_t pick = whole(v["sources"][row]);
    if (pick == kIdleRow) continue;
    const Vector pre =
        biased(rows_of(v["pre"], 2 * width, {row, 1}),
               h.bias ? rows_of(v["bias"], 2 * width, {whole(v["picks"][pick]), 1}) : Vector());
    for (int64_t i = 0; i < width; ++i)
      body(pick, row * width + i, 2 * row * width + i, of_gate(h.glu, pre[i]),
           of_value(h.glu, pre[width + i]));
  }
}

void compute(const ExpertActivation& op, Values& v) {
  Vector& y = v["y"] = Vector(op.y.size());
  const Vector& gates = v["gates"];
  for_each_element(op.hidden, v, [&](int64_t pick, int64_t at, int64_t, Factor gate, Factor up) {
    y[at] = gates[pick] * gate.value * up.value;
  });
}

void compute(const ExpertActivationBackward& op, Values& v) {
  compute(ExpertActivation{op.hidden, op.dy}, v);
  const Vector& gates = v["gates"];
  const Vector& dy = v["dy"];
  Vector& dpre = v["dpre"];
  Vector& dgates = v["dgates"];
  for_each_element(op.hidden, v,
                   [&](int64_t pick, int64_t at, int64_t in_pre, Factor gate, Factor up) {
                     dgates[pick] += dy[at] * gate.value * up.value;
                     dpre[in_pre] = dy[at] * gates[pick] * gate.slope * up.value;
                     dpre[in_pre + op.dy.cols()] = dy[at] * gates[pick] * gate.value * up.slope;
                   });
}

double objective(const ExpertActivationBackward& op, Values& v) {
  compute(ExpertActivation{op.hidden, op.dy}, v);
  return dot(v["y"], v["dy"]);
}

/// One expert's output for one token.
Vector expert_output(const DecodeExperts& op, const Vector& x, int64_t expert, Values& v) {
  const int64_t width = op.down.cols();
  const auto own = [&](std::string_view name) {
    return rows_of(v[name], std::ssize(v[name]) / op.logits.cols(), {expert, 1});
  };
  Vector pre(2 * width);
  add_linear(pre, x, own("up"), own("up_bias"), op.x.cols());
  Vector hidden(width);
  for (int64_t i = 0; i < width; ++i)
    hidden[i] = of_gate(op.glu, pre[i]).value * of_value(op.glu, pre[width + i]).value;
  Vector y(x.size());
  add_linear(y, hidden, own("down"), own("down_bias"), width);
  return y;
}

void compute(const DecodeExperts& op, Values& v) {
  const int64_t cols = op.x.cols();
  Values norm{{"x", v["x"]}, {"weight", v["norm_weight"]}, {"sum", v["x"]}, {"y", v["x"]}};
  if (op.norm_weight)
    apply_in_float64(LayerNorm{.x = op.x, .epsilon = op.epsilon, .rms = true}, norm);
  const Tensor picks(nullptr, {op.x.rows(), op.picks}, DType::kI32);
  v["picks"] = v["gates"] = Vector(picks.size());
  apply_in_float64(Route{op.logits, op.rule, {}, picks, {}}, v);
  Vector& y = v["y"] = biased(v["y"], v["addend"]);
  for (int64_t pick = 0; pick < picks.size(); ++pick) {
    const int64_t token = pick / op.picks;
    const Vector output =
        expert_output(op, rows_of(norm["y"], cols, {token, 1}), whole(v["picks"][pick]), v);
    for (int64_t i = 0; i < cols; ++i) y[token * cols + i] += v["gates"][pick] * output[i];
  }
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<ExpertActivation>(compute),
                     reference<ExpertActivationBackward>(compute, objective),
                     reference<DecodeExperts>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
