#include "ops/qk_norm.h"
#include "lab/float64/arithmetic.h"
#include "ops/rope.h"

namespace kiln::lab::float64 {
namespace {

/// For each element of y, its place in qkv, or −1 if it is shared.
template <class TypedOp>
std::vector<int64_t> sources_of(const TypedOp& op) {
  const AttentionShape& s = op.shape;
  const QkvLayout& layout = op.layout;
  const int64_t gates = layout.gated ? s.query_width() : 0;
  std::vector<int64_t> sources;
  for (int64_t i = 0; i < op.qkv.rows() * s.qkv_width(); ++i) {
    const int64_t row = i / s.qkv_width() * op.qkv.cols();
    const int64_t col = i % s.qkv_width();
    const int64_t as_key =
        layout.keys_as_values && col >= s.value_column(0) ? col - s.kv_width() : col;
    if (col < s.query_width()) {
      sources.push_back(row + col + (layout.gated ? col / s.head_size * s.head_size : 0));
    } else {
      sources.push_back(layout.shared_kv ? -1 : row + gates + as_key);
    }
  }
  return sources;
}

/// qkv laid out like y.
Vector gathered(const std::vector<int64_t>& sources, Values& v) {
  Vector x = v["shared"];
  x.resize(sources.size());
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = sources[i] < 0 ? x[i] : v["qkv"][sources[i]];
  return x;
}

/// Calls body(index in rstd, first element in y, size, the name of its weight's gradient) for each
/// norm.
template <class TypedOp, class Body>
void for_each_norm(const TypedOp& op, const Body& body) {
  const AttentionShape& s = op.shape;
  const int64_t of_kv = op.layout.shared_kv ? 0 : (op.layout.normed_values ? 2 : 1) * s.kv_width();
  int64_t index = 0;
  for (int64_t token = 0; token < op.qkv.rows(); ++token) {
    for (int64_t column = 0; column < s.query_width() + of_kv;) {
      const bool is_query = column < s.query_width();
      const int64_t all_heads = is_query ? s.query_width() : s.kv_width();
      const int64_t size = op.spans_heads ? all_heads : s.head_size;
      const std::string_view otherwise = column < s.value_column(0) ? "dk_weight" : "dv_weight";
      body(index++, token * s.qkv_width() + column, size, is_query ? "dq_weight" : otherwise);
      column += size;
    }
  }
}

/// RoPE on values that lie like y. Shared keys have had theirs.
template <class TypedOp>
Vector turned(const TypedOp& op, const Vector& y, Values& v, bool inverse) {
  const Rotation& rope = op.rope;
  if (!rope.frequencies) return y;
  AttentionShape shape = op.shape;
  const Tensor like_y(nullptr, op.qkv.shape().with(-1, shape.qkv_width()), op.qkv.dtype());
  if (op.layout.shared_kv) shape.kv_heads = 0;
  Values own{{"qkv", y}, {"positions", v["positions"]}, {"frequencies", v["frequencies"]}};
  apply_in_float64(Rope{like_y, rope.positions, rope.frequencies, shape, rope.factor, inverse,
                        shape.head_size - 2 * rope.frequencies.size()},
                   own);
  return own["qkv"];
}

void compute(const QkNorm& op, Values& v) {
  Vector y = gathered(sources_of(op), v);
  for_each_norm(op, [&](int64_t index, int64_t first, int64_t size, std::string_view gradient) {
    const Vector& weight = v[gradient.substr(1)];
    double* x = &y[first];
    const double rstd = v["rstd"][index] =
        1 / std::sqrt(std::inner_product(x, x + size, x, 0.0) / real(size) + op.epsilon);
    for (int64_t i = 0; i < size; ++i) x[i] *= rstd * (weight.empty() ? 1 : weight[i]);
  });
  v["y"] = turned(op, y, v, false);
}

void compute(const QkNormBackward& op, Values& v) {
  const std::vector<int64_t> sources = sources_of(op);
  const Vector all_x = gathered(sources, v);
  Vector all_d = turned(op, v["dy"], v, true);
  for_each_norm(op, [&](int64_t index, int64_t first, int64_t size, std::string_view gradient) {
    const Vector& weight = v[gradient.substr(1)];
    Vector& dweight = v[gradient];
    const double* x = &all_x[first];
    const double rstd = v["rstd"][index];
    double* d = &all_d[first];
    for (int64_t i = 0; i < std::ssize(weight); ++i) {
      if (!dweight.empty()) dweight[i] += d[i] * x[i] * rstd;
      d[i] *= weight[i];
    }
    const double along_x = std::inner_product(d, d + size, x, 0.0) / real(size);
    for (int64_t i = 0; i < size; ++i) d[i] = rstd * d[i] - std::pow(rstd, 3) * along_x * x[i];
  });
  Vector& dqkv = v["dqkv"];
  for (const int64_t source : sources) {
    if (source >= 0) dqkv[source] = 0;
  }
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] >= 0) dqkv[sources[i]] += all_d[i];
  }
}

double objective(const QkNormBackward& op, Values& v) {
  compute(QkNorm{.qkv = op.qkv,
                 .shape = op.shape,
                 .epsilon = 0.1F,
                 .spans_heads = op.spans_heads,
                 .rope = op.rope,
                 .layout = op.layout},
          v);
  return dot(v["y"], v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<QkNorm>(compute), reference<QkNormBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
