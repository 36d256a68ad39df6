#include "ops/gate_rows.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

Vector gated(Vector x, const Vector& logits) {
  for (std::size_t i = 0; i < x.size(); ++i)
    x[i] *= sigmoid(logits[i / (x.size() / logits.size())]);
  return x;
}

void compute(const GateRows& /*op*/, Values& v) { v["y"] = gated(v["x"], v["logits"]); }

void compute(const GateRowsBackward& op, Values& v) {
  v["dx"] = gated(v["dy"], v["logits"]);
  for (int64_t row = 0; row < op.x.rows(); ++row)
    v["dlogits"][row] = sigmoid(-v["logits"][row]) * dot(rows_of(v["dx"], op.x.cols(), {row, 1}),
                                                         rows_of(v["x"], op.x.cols(), {row, 1}));
}

double objective(const GateRowsBackward& /*op*/, Values& v) {
  return dot(gated(v["x"], v["logits"]), v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<GateRows>(compute), reference<GateRowsBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
