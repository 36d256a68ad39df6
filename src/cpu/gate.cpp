#include "ops/gate.h"
#include "cpu/activation.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

float opening(bool gelu, float gate) { return gelu ? activation<true>(gate) : sigmoid(gate); }

/// Calls body(index in y, in the gates, in the values) for each element of a tensor like y.
template <class TypedOp, class Body>
void for_each_gate(const TypedOp& op, const Tensor& y, const Body& body) {
  const int64_t cols = y.cols();
  for_pieces(y.rows(), 1, [&](int64_t row, int64_t) {
    const int64_t gates = row * op.gates.cols();
    const int64_t values = row * op.values.cols();
    for (int64_t i = 0; i < cols; ++i)
      body(row * cols + i, gates + op.gate_columns[i], values + op.value_columns[i]);
  });
}

bool gate(Call& call, const Gate& op) {
  if (call.dry()) return true;
  const auto* gates = op.gates.as<float>();
  const auto* values = op.values.as<float>();
  auto* y = op.y.as<float>();
  for_each_gate(op, op.y, [&](int64_t i, int64_t g, int64_t v) {
    y[i] = values[v] * opening(op.gelu, gates[g]);
  });
  return true;
}

bool gate_backward(Call& call, const GateBackward& op) {
  if (call.dry()) return true;
  const auto* dy = op.dy.as<float>();
  const auto* gates = op.gates.as<float>();
  const auto* values = op.values.as<float>();
  auto* dgates = op.dgates.as<float>();
  auto* dvalues = op.dvalues.as<float>();
  for_each_gate(op, op.dy, [&](int64_t i, int64_t g, int64_t v) {
    const float slope =
        op.gelu ? activation_slope<true>(gates[g]) : sigmoid(gates[g]) * sigmoid(-gates[g]);
    dgates[g] = dy[i] * values[v] * slope;
    if (dvalues != nullptr) dvalues[v] = dy[i] * opening(op.gelu, gates[g]);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", gate, {"gate_columns", "value_columns", "gelu"}),
                              variant("cpu", gate_backward,
                                      {"gate_columns", "value_columns", "gelu", "no dvalues"})});
});

}  // namespace
}  // namespace kiln::cpu
