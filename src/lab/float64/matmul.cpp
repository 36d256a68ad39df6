#include "ops/matmul.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const Matmul& op, Values& v) {
  add_linear(v["y"], v["x"], v["weight"], v["bias"], op.x.cols());
}
void compute(const MatmulInputGrad& op, Values& v) {
  add_input_grad(v["dx"], v["dy"], v["weight"], op.weight);
}
void compute(const MatmulWeightGrad& op, Values& v) {
  add_weight_grad(v["dweight"], v["dy"], v["x"], op.dweight);
}
void compute(const BiasGrad& /*op*/, Values& v) { add_column_sums(v["dbias"], v["dy"]); }

double objective_of_linear(const Tensor& weight, Values& v) {
  Vector y(v["dy"].size());
  add_linear(y, v["x"], v["weight"], {}, weight.cols());
  return dot(y, v["dy"]);
}
double objective(const MatmulInputGrad& op, Values& v) { return objective_of_linear(op.weight, v); }
double objective(const MatmulWeightGrad& op, Values& v) {
  return objective_of_linear(op.dweight, v);
}
double objective(const BiasGrad& op, Values& v) {
  return dot(biased(Vector(op.dy.size()), v["bias"]), v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Matmul>(compute), reference<MatmulInputGrad>(compute, objective),
                     reference<MatmulWeightGrad>(compute, objective),
                     reference<BiasGrad>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
