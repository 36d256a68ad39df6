#include "ops/qk_norm.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// Calls body(index in rstd, first element in qkv, is a query) for each query and key head.
template <class TypedOp, class Body>
void for_each_head(const TypedOp& op, const Body& body) {
  const int64_t heads = op.shape.heads + op.shape.kv_heads;
  for (int64_t i = 0; i < op.qkv.rows() * heads; ++i)
    body(i, i / heads * op.qkv.cols() + i % heads * op.shape.head_size, i % heads < op.shape.heads);
}

void compute(const QkNorm& op, Values& v) {
  const int64_t size = op.shape.head_size;
  Vector& y = v["y"] = v["qkv"];
  for_each_head(op, [&](int64_t index, int64_t first, bool is_query) {
    const Vector& weight = v[is_query ? "q_weight" : "k_weight"];
    double* x = &y[first];
    const double rstd = v["rstd"][index] =
        1 / std::sqrt(std::inner_product(x, x + size, x, 0.0) / real(size) + op.epsilon);
    for (int64_t i = 0; i < size; ++i) x[i] *= rstd * weight[i];
  });
}

void compute(const QkNormBackward& op, Values& v) {
  const int64_t size = op.shape.head_size;
  Vector& dqkv = v["dqkv"] = v["dy"];
  for_each_head(op, [&](int64_t index, int64_t first, bool is_query) {
    const Vector& weight = v[is_query ? "q_weight" : "k_weight"];
    Vector& dweight = v[is_query ? "dq_weight" : "dk_weight"];
    const double* x = &v["qkv"][first];
    const double rstd = v["rstd"][index];
    double* d = &dqkv[first];
    for (int64_t i = 0; i < size; ++i) {
      if (!dweight.empty()) dweight[i] += d[i] * x[i] * rstd;
      d[i] *= weight[i];
    }
    const double along_x = std::inner_product(d, d + size, x, 0.0) / real(size);
    for (int64_t i = 0; i < size; ++i) d[i] = rstd * d[i] - std::pow(rstd, 3) * along_x * x[i];
  });
}

double objective(const QkNormBackward& op, Values& v) {
  compute(QkNorm{.qkv = op.qkv, .shape = op.shape, .epsilon = 0.1F}, v);
  return dot(v["y"], v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<QkNorm>(compute), reference<QkNormBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
