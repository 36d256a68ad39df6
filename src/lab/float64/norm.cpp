#include "ops/norm.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const LayerNorm& op, Values& v) {
  const int64_t c = op.x.cols();
  Vector x = v["x"];
  for (int64_t i = 0; i < op.branch.size(); ++i) v["sum"][i] = x[i] += v["branch"][i];
  Vector y(x.size());
  for (int64_t row = 0; row < op.x.rows(); ++row) {
    const double* values = &x[row * c];
    const double mean = op.rms ? 0 : std::accumulate(values, values + c, 0.0) / real(c);
    const double variance =
        std::inner_product(values, values + c, values, 0.0) / real(c) - mean * mean;
    const double rstd = 1 / std::sqrt(variance + op.epsilon);
    if (op.mean) v["mean"][row] = mean;
    if (op.rstd) v["rstd"][row] = rstd;
    for (int64_t i = 0; i < c; ++i) y[row * c + i] = (values[i] - mean) * rstd * v["weight"][i];
  }
  v["y"] = biased(y, v["bias"]);
}

void compute(const LayerNormBackward& op, Values& v) {
  const int64_t c = op.x.cols();
  for (int64_t row = 0; row < op.x.rows(); ++row) {
    Vector normalised(c);
    Vector g(c);
    for (int64_t i = 0; i < c; ++i) {
      normalised[i] = (v["x"][row * c + i] - (op.rms ? 0 : v["mean"][row])) * v["rstd"][row];
      g[i] = v["dy"][row * c + i] * v["weight"][i];
      if (op.dweight) v["dweight"][i] += v["dy"][row * c + i] * normalised[i];
    }
    const double g_mean = op.rms ? 0 : std::accumulate(g.begin(), g.end(), 0.0) / real(c);
    const double gx_mean =
        std::inner_product(g.begin(), g.end(), normalised.begin(), 0.0) / real(c);
    for (int64_t i = 0; i < c; ++i) {
      v["dx"][row * c + i] = v["rstd"][row] * (g[i] - g_mean - normalised[i] * gx_mean) +
                             (op.dskip ? v["dskip"][row * c + i] : 0);
    }
  }
  add_column_sums(v["dbias"], v["dy"]);
  add_column_sums(v["dx_bias"], v["dx"]);
}

double objective(const LayerNormBackward& op, Values& v) {
  Values forward{{"x", biased(v["x"], v["x_bias"])},
                 {"weight", v["weight"]},
                 {"bias", v["bias"]},
                 {"mean", v["mean"]},
                 {"rstd", v["rstd"]}};
  compute(LayerNorm{.x = op.x, .mean = op.mean, .rstd = op.rstd, .epsilon = 0.1F, .rms = op.rms},
          forward);
  for (const char* saved : {"mean", "rstd"}) v[saved] = forward[saved];
  return dot(v["dy"], forward["y"]) + dot(v["dskip"], forward["x"]);
}

void compute(const Fp8LayerNorm& op, Values& v) {
  compute(op.plain, v);
  fill_cast(op.cast, v["y"], op.plain.x.cols(), v);
}

void compute(const Fp8LayerNormBackward& op, Values& v) {
  compute(op.plain, v);
  fill_cast(op.cast, v["dx"], op.plain.x.cols(), v);
}

double objective(const Fp8LayerNormBackward& op, Values& v) { return objective(op.plain, v); }

const Registration<Reference> kReferences([] {
  return std::vector{
      reference<LayerNorm>(compute), reference<LayerNormBackward>(compute, objective),
      reference<Fp8LayerNorm>(compute), reference<Fp8LayerNormBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
