#include "ops/gelu.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const Gelu& /*op*/, Values& v) {
  std::transform(v["x"].begin(), v["x"].end(), v["y"].begin(), gelu);
}
void compute(const GeluBackward& op, Values& v) {
  for (int64_t i = 0; i < op.x.size(); ++i) v["dx"][i] = v["dy"][i] * gelu_slope(v["x"][i]);
}
void compute(const MatmulGelu& op, Values& v) {
  add_linear(v["pre"], v["x"], v["weight"], v["bias"], op.x.cols());
  std::transform(v["pre"].begin(), v["pre"].end(), v["y"].begin(), gelu);
}
void compute(const MatmulGeluBackward& op, Values& v) {
  add_input_grad(v["dpre"], v["dy"], v["weight"], op.weight);
  for (int64_t i = 0; i < op.pre.size(); ++i) v["dpre"][i] *= gelu_slope(v["pre"][i]);
  add_column_sums(v["dbias"], v["dpre"]);
}

void compute(const Fp8MatmulGelu& op, Values& v) {
  add_fp8_product(v["pre"], op.product, v);
  Vector y = v["pre"];
  std::transform(y.begin(), y.end(), y.begin(), gelu);
  fill_cast(op.cast, y, op.pre.cols(), v);
}

void compute(const Fp8MatmulGeluBackward& op, Values& v) {
  Vector dpre(op.pre.size());
  add_fp8_product(dpre, op.product, v);
  for (int64_t i = 0; i < op.pre.size(); ++i) dpre[i] *= gelu_slope(v["pre"][i]);
  add_column_sums(v["dbias"], dpre);
  fill_cast(op.cast, dpre, op.pre.cols(), v);
}

Vector activated(Vector x) {
  std::transform(x.begin(), x.end(), x.begin(), gelu);
  return x;
}

double objective(const GeluBackward& /*op*/, Values& v) { return dot(activated(v["x"]), v["dy"]); }

double objective(const MatmulGeluBackward& op, Values& v) {
  Vector y(op.dy.size());
  add_linear(y, activated(biased(v["pre"], v["bias"])), v["weight"], {}, op.pre.cols());
  return dot(y, v["dy"]);
}

/// The product is the gradient of the GELU's output.
double objective(const Fp8MatmulGeluBackward& op, Values& v) {
  Values no_bias = v;
  no_bias.erase("bias");
  Vector dy(op.pre.size());
  add_fp8_product(dy, op.product, no_bias);
  return dot(activated(biased(v["pre"], v["bias"])), dy);
}

const Registration<Reference> kReferences([] {
  return std::vector{
      reference<Gelu>(compute),          reference<GeluBackward>(compute, objective),
      reference<MatmulGelu>(compute),    reference<MatmulGeluBackward>(compute, objective),
      reference<Fp8MatmulGelu>(compute), reference<Fp8MatmulGeluBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
