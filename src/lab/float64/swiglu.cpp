#include "ops/swiglu.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void compute(const Swiglu& op, Values& v) {
  const int64_t width = op.y.cols();
  const Vector& x = v["x"];
  Vector& y = v["y"];
  for (int64_t i = 0; i < op.y.size(); ++i) {
    const int64_t gate = i + i / width * width;
    y[i] = x[gate] * sigmoid(x[gate]) * x[gate + width];
  }
}

void compute(const SwigluBackward& op, Values& v) {
  const int64_t width = op.dy.cols();
  const Vector& x = v["x"];
  const Vector& dy = v["dy"];
  Vector& dx = v["dx"];
  for (int64_t i = 0; i < op.dy.size(); ++i) {
    const int64_t gate = i + i / width * width;
    dx[gate] = dy[i] * x[gate + width] * sigmoid(x[gate]) * (1 + x[gate] * sigmoid(-x[gate]));
    dx[gate + width] = dy[i] * x[gate] * sigmoid(x[gate]);
  }
}

double objective(const SwigluBackward& op, Values& v) {
  v["y"] = v["dy"];
  compute(Swiglu{op.x, op.dy}, v);
  return dot(v["y"], v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Swiglu>(compute), reference<SwigluBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
