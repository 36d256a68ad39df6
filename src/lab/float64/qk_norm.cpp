#include "ops/qk_norm.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// Calls body(index in rstd, first element in qkv, size, is of the queries) for each norm.
template <class TypedOp, class Body>
void for_each_norm(const TypedOp& op, const Body& body) {
  const AttentionShape& s = op.shape;
  int64_t index = 0;
  for (int64_t token = 0; token < op.qkv.rows(); ++token) {
    for (int64_t column = 0; column < s.query_width() + s.kv_width();) {
      const bool is_query = column < s.query_width();
      const int64_t all_heads = is_query ? s.query_width() : s.kv_width();
      const int64_t size = op.spans_heads ? all_heads : s.head_size;
      body(index++, token * op.qkv.cols() + column, size, is_query);
      column += size;
    }
  }
}

void compute(const QkNorm& op, Values& v) {
  Vector& y = v["y"] = v["qkv"];
  for_each_norm(op, [&](int64_t index, int64_t first, int64_t size, bool is_query) {
    const Vector& weight = v[is_query ? "q_weight" : "k_weight"];
    double* x = &y[first];
    const double rstd = v["rstd"][index] =
        1 / std::sqrt(std::inner_product(x, x + size, x, 0.0) / real(size) + op.epsilon);
    for (int64_t i = 0; i < size; ++i) x[i] *= rstd * weight[i];
  });
}

void compute(const QkNormBackward& op, Values& v) {
  Vector& dqkv = v["dqkv"] = v["dy"];
  for_each_norm(op, [&](int64_t index, int64_t first, int64_t size, bool is_query) {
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
  compute(QkNorm{.qkv = op.qkv, .shape = op.shape, .epsilon = 0.1F, .spans_heads = op.spans_heads},
          v);
  return dot(v["y"], v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<QkNorm>(compute), reference<QkNormBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
