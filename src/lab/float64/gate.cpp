#include "ops/gate.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// Where in `matrix` the chosen columns have element i of a result with so many `cols`.
int64_t place_of(const Tensor& matrix, const Columns& chosen, int64_t i, int64_t cols) {
  const int64_t col = i % cols;
  return i / cols * matrix.cols() +
         (chosen ? chosen.first + col / chosen.run * chosen.step + col % chosen.run : col);
}

void compute(const Gate& op, Values& v) {
  Vector& y = v["y"] = Vector(op.y.size());
  for (int64_t i = 0; i < op.y.size(); ++i) {
    y[i] =
        v["values"][place_of(op.values, op.value_columns, i, op.y.cols())] *
        (op.gelu ? gelu : sigmoid)(v["gates"][place_of(op.gates, op.gate_columns, i, op.y.cols())]);
  }
}

void compute(const GateBackward& op, Values& v) {
  for (int64_t i = 0; i < op.dy.size(); ++i) {
    const int64_t in_gates = place_of(op.gates, op.gate_columns, i, op.dy.cols());
    const int64_t in_values = place_of(op.values, op.value_columns, i, op.dy.cols());
    const double gate = v["gates"][in_gates];
    v["dgates"][in_gates] = v["dy"][i] * v["values"][in_values] *
                            (op.gelu ? gelu_slope(gate) : sigmoid(gate) * sigmoid(-gate));
    if (op.dvalues) v["dvalues"][in_values] = v["dy"][i] * (op.gelu ? gelu : sigmoid)(gate);
  }
}

double objective(const GateBackward& op, Values& v) {
  compute(Gate{op.gates, op.values, op.dy, op.gate_columns, op.value_columns, op.gelu}, v);
  return dot(v["y"], v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Gate>(compute), reference<GateBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
