#include "ops/expert_matmul.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

Span group_of(Values& v, int64_t expert) {
  return {whole(v["starts"][expert]), whole(v["starts"][expert + 1] - v["starts"][expert])};
}

/// Takes the values "x", "weight", "left" and "right", and from the op only its sizes.
void compute(const ExpertMatmul& op, Values& v) {
  const int64_t cols = op.y.cols();
  for (int64_t expert = 0; expert < op.groups.count(); ++expert) {
    const Span rows = group_of(v, expert);
    if (rows.count == 0) continue;
    Vector y(rows.count * cols);
    const auto add = [&](const Vector& x, const Vector& stack, int64_t depth) {
      const Vector own = rows_of(x, depth, rows);
      const Vector weight = rows_of(stack, depth * cols, {expert, 1});
      add_product(y, cols, depth, plain(own, depth),
                  op.is_gradient ? plain(weight, cols) : flipped(weight, depth));
    };
    add(v["x"], v["weight"], op.x.cols());
    if (op.term) add(v["left"], v["right"], op.term.left.cols());
    std::ranges::transform(y, &v["y"][rows.first * cols],
                           [&](double sum) { return op.factor * sum; });
  }
}

void compute(const Fp8ExpertMatmul& op, Values& v) {
  const Tensor& b = op.product.b;
  for (double& value : v["x"] = v["a"]) value /= v["a_scale"][1] * v["b_scale"][1];
  const Vector& codes = v["b"];
  Vector& weight = v["weight"] = codes;
  for (int64_t i = 0; op.is_gradient && i < b.size(); ++i)
    weight[i % b.cols() * b.rows() + i / b.cols()] = codes[i];
  compute(ExpertMatmul{op.product.a, {}, op.term, op.groups, op.y, op.is_gradient}, v);
}

void compute(const ExpertWeightGrad& op, Values& v) {
  const int64_t outputs = op.dy.cols();
  const int64_t inputs = op.x.cols();
  for (int64_t expert = 0; expert < op.groups.count(); ++expert) {
    const Span rows = group_of(v, expert);
    if (rows.count == 0) continue;
    Vector sum = rows_of(v["dweight"], outputs * inputs, {expert, 1});
    add_product(sum, inputs, rows.count, flipped(rows_of(v["dy"], outputs, rows), outputs),
                plain(rows_of(v["x"], inputs, rows), inputs));
    std::ranges::copy(sum, &v["dweight"][expert * outputs * inputs]);
  }
}

double objective(const ExpertWeightGrad& op, Values& v) {
  v["y"] = Vector(op.dy.size());
  compute(ExpertMatmul{op.x, {}, {}, op.groups, op.dy}, v);
  return dot(v["y"], v["dy"]);
}

void compute(const ExpertBiasGrad& op, Values& v) {
  const int64_t cols = op.dy.cols();
  for (int64_t expert = 0; expert < op.groups.count(); ++expert) {
    Vector sums = rows_of(v["dbias"], cols, {expert, 1});
    add_column_sums(sums, rows_of(v["dy"], cols, group_of(v, expert)));
    std::ranges::copy(sums, &v["dbias"][expert * cols]);
  }
}

double objective(const ExpertBiasGrad& op, Values& v) {
  double total = 0;
  for (int64_t expert = 0; expert < op.groups.count(); ++expert) {
    const Vector dy = rows_of(v["dy"], op.dy.cols(), group_of(v, expert));
    total += dot(biased(Vector(dy.size()), rows_of(v["bias"], op.dy.cols(), {expert, 1})), dy);
  }
  return total;
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<ExpertMatmul>(compute), reference<Fp8ExpertMatmul>(compute),
                     reference<ExpertWeightGrad>(compute, objective),
                     reference<ExpertBiasGrad>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
