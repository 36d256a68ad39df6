#include "ops/sinks.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// Calls body(head, index in lse, index in y) for each element of y.
template <class Body>
void for_each_element(const Tensor& y, const Tensor& lse, const Body& body) {
  const int64_t heads = lse.shape()[1];
  const int64_t seq = lse.cols();
  for (int64_t i = 0; i < y.size(); ++i) {
    const int64_t token = i / y.cols();
    const int64_t head = i % y.cols() / (y.cols() / heads);
    body(head, (token / seq * heads + head) * seq + token % seq, i);
  }
}

void compute(const AddSinks& op, Values& v) {
  const Vector before = v["lse"];
  const Vector& sinks = v["sinks"];
  Vector& lse = v["lse"];
  Vector& y = v["y"];
  for_each_element(op.y, op.lse, [&](int64_t head, int64_t at, int64_t i) {
    lse[at] = std::log(std::exp(before[at]) + std::exp(sinks[head]));
    y[i] *= std::exp(before[at] - lse[at]);
  });
}

void compute(const SinksBackward& op, Values& v) {
  for_each_element(op.y, op.lse, [&](int64_t head, int64_t at, int64_t i) {
    v["dsinks"][head] -= std::exp(v["sinks"][head] - v["lse"][at]) * v["dy"][i] * v["y"][i];
  });
}

/// The y and lse that it first sees stand for those without sinks.
double objective(const SinksBackward& op, Values& v) {
  v["y"] = v.try_emplace("plain y", v["y"]).first->second;
  v["lse"] = v.try_emplace("plain lse", v["lse"]).first->second;
  compute(AddSinks{op.sinks, op.y, op.lse}, v);
  return dot(v["y"], v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<AddSinks>(compute), reference<SinksBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
