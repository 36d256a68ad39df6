#include "ops/cross_entropy.h"

#include "lab/float64/arithmetic.h"
#include "ops/softcap.h"

namespace kiln::lab::float64 {
namespace {

void classify(Vector& logits, int64_t vocab, double cap, Values& v) {
  const Vector& targets = v["targets"];
  const Vector& weights = v["loss_weights"];
  const int64_t cols = std::ssize(logits) / std::ssize(targets);
  for (int64_t row = 0; row < std::ssize(targets); ++row) {
    double* x = &logits[row * cols];
    const int64_t target = whole(targets[row]);
    Vector capped(x, x + vocab);
    for (double& logit : capped) logit = cap > 0 ? cap * std::tanh(logit / cap) : logit;
    const double lse = log_sum_exp(capped.data(), vocab);
    v["losses"][row] = target < 0 ? 0 : lse - capped[target];
    for (int64_t c = 0; c < cols && !weights.empty(); ++c) {
      const double slope = cap > 0 ? std::pow(std::cosh(x[c] / cap), -2) : 1;
      x[c] = target < 0 || c >= vocab
                 ? 0
                 : weights[row] * (std::exp(capped[c] - lse) - (c == target ? 1 : 0)) * slope;
    }
  }
}

void compute(const Softcap& op, Values& v) {
  for (double& logit : v["logits"]) logit = op.cap * std::tanh(logit / op.cap);
}

void compute(const CrossEntropy& op, Values& v) { classify(v["logits"], op.vocab, op.cap, v); }

Vector logit_gradients(const HeadLoss& op, Values& v) {
  Vector logits(op.x.rows() * op.weight.rows());
  add_linear(logits, v["x"], v["weight"], {}, op.x.cols());
  classify(logits, op.vocab, op.cap, v);
  return logits;
}

void compute(const HeadLoss& op, Values& v) {
  const Vector dlogits = logit_gradients(op, v);
  if (op.dx) add_input_grad(v["dx"], dlogits, v["weight"], op.weight);
  if (op.selector) {
    Vector of_all_rows(op.weight.size());
    add_weight_grad(of_all_rows, dlogits, v["x"], op.weight);
    add_weight_grad(v["dweight"], v["selector"], of_all_rows, op.dweight);
  } else if (op.dweight) {
    add_weight_grad(v["dweight"], dlogits, v["x"], op.weight);
  }
}

double objective(const HeadLoss& op, Values& v) {
  logit_gradients(op, v);
  return dot(v["losses"], v["loss_weights"]);
}

void compute(const Fp8HeadLoss& op, Values& v) { compute(op.plain, v); }
double objective(const Fp8HeadLoss& op, Values& v) { return objective(op.plain, v); }

const Registration<Reference> kReferences([] {
  return std::vector{reference<Softcap>(compute), reference<CrossEntropy>(compute),
                     reference<HeadLoss>(compute, objective),
                     reference<Fp8HeadLoss>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
