#include "ops/attention.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// One query of one head.
struct Query {
  AttentionShape shape;
  int64_t row, head, t, seq, start;
  DropoutMask mask;
  const Vector* given_mask;

  [[nodiscard]] int64_t index() const { return (row * shape.heads + head) * seq + t; }
  [[nodiscard]] bool sees(int64_t key) const {
    return key >= start && (shape.window == 0 || t - key < shape.window);
  }
  [[nodiscard]] int64_t in_qkv(int64_t time, int64_t place) const {
    return ((row * seq + time) * (shape.heads + 2 * shape.kv_heads) + place) * shape.head_size;
  }
  [[nodiscard]] int64_t query() const { return in_qkv(t, head); }
  [[nodiscard]] int64_t key(int64_t time) const {
    return in_qkv(time, shape.heads + head * shape.kv_heads / shape.heads);
  }
  [[nodiscard]] int64_t value(int64_t time) const {
    return key(time) + shape.kv_heads * shape.head_size;
  }
  [[nodiscard]] int64_t in_y() const {
    return ((row * seq + t) * shape.heads + head) * shape.head_size;
  }

  [[nodiscard]] double dot(const double* a, const double* b) const {
    return std::inner_product(a, a + shape.head_size, b, 0.0);
  }
  [[nodiscard]] double score(const Vector& qkv, int64_t time) const {
    return sees(time) ? dot(&qkv[query()], &qkv[key(time)]) / std::sqrt(shape.head_size)
                      : -HUGE_VAL;
  }
  [[nodiscard]] double kept(int64_t time) const {
    return given_mask->empty() ? mask.factor(index() * seq + time)
                               : (*given_mask)[index() * seq + time];
  }
  void add(double* to, double factor, const double* from) const {
    for (int64_t i = 0; i < shape.head_size && factor != 0; ++i) to[i] += factor * from[i];
  }
};

/// With values["mask"], that takes the place of the op's own dropout mask.
template <class TypedOp, class Body>
void for_each_query(const TypedOp& op, Values& v, const Body& body) {
  const int64_t rows = op.y.shape()[0];
  const int64_t seq = op.y.shape()[1];
  const Vector* given_mask = &v["mask"];
  const Vector& starts = v["sequence_starts"];
#pragma omp parallel for
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < op.shape.heads * seq; ++i) {
      const int64_t start = starts.empty() ? 0 : whole(starts[row * seq + i % seq]);
      body(Query{op.shape, row, i / seq, i % seq, seq, start, op.dropout.mask(), given_mask});
    }
  }
}

void compute(const Attention& op, Values& v) {
  const Vector& qkv = v["qkv"];
  Vector& y = v["y"];
  Vector& saved = v["lse"];
  for_each_query(op, v, [&](const Query& q) {
    Vector scores(q.t + 1);
    for (int64_t key = 0; key <= q.t; ++key) scores[key] = q.score(qkv, key);
    const double lse = log_sum_exp(scores.data(), q.t + 1);
    if (op.lse) saved[q.index()] = lse;
    for (int64_t key = 0; key <= q.t; ++key) {
      q.add(&y[q.in_y()], std::exp(scores[key] - lse) * q.kept(key), &qkv[q.value(key)]);
    }
  });
}

void compute(const AttentionBackward& op, Values& v) {
  const Vector& qkv = v["qkv"];
  const Vector& y = v["y"];
  const Vector& all_dy = v["dy"];
  const Vector& lse = v["lse"];
  Vector& dqkv = v["dqkv"];
  for_each_query(op, v, [&](const Query& q) {
    const double* dy = &all_dy[q.in_y()];
    const double delta = q.dot(dy, &y[q.in_y()]);
    for (int64_t key = 0; key <= q.t; ++key) {
      const double p = std::exp(q.score(qkv, key) - lse[q.index()]);
      const double dp = q.dot(dy, &qkv[q.value(key)]) * q.kept(key);
      const double ds = p * (dp - delta) / std::sqrt(q.shape.head_size);
      q.add(&dqkv[q.query()], ds, &qkv[q.key(key)]);
      q.add(&dqkv[q.key(key)], ds, &qkv[q.query()]);
      q.add(&dqkv[q.value(key)], p * q.kept(key), dy);
    }
  });
  add_column_sums(v["dbias"], dqkv);
}

double objective(const AttentionBackward& op, Values& v) {
  Values forward{{"qkv", biased(v["qkv"], v["bias"])},
                 {"sequence_starts", v["sequence_starts"]},
                 {"y", Vector(op.y.size())},
                 {"lse", v["lse"]}};
  compute(Attention{op.qkv, op.sequence_starts, op.y, op.lse, op.shape, op.dropout}, forward);
  for (const char* saved : {"y", "lse"}) v[saved] = forward[saved];
  return dot(v["y"], v["dy"]);
}

void compute(const Fp8AttentionBackward& op, Values& v) {
  v["dqkv"].resize(op.plain.qkv.size());
  compute(op.plain, v);
  fill_cast(op.cast, v["dqkv"], op.plain.qkv.cols(), v);
}

double objective(const Fp8AttentionBackward& op, Values& v) { return objective(op.plain, v); }

const Registration<Reference> kReferences([] {
  return std::vector{reference<Attention>(compute),
                     reference<AttentionBackward>(compute, objective),
                     reference<Fp8AttentionBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
