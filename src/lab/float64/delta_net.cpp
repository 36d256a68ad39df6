#include "ops/delta_net.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

constexpr int64_t kTaps = DeltaShape::kTaps;

/// How many tokens come before each one in its sequence.
std::vector<int64_t> depths_of(const Tensor& x, Values& v) {
  const Vector& starts = v["sequence_starts"];
  std::vector<int64_t> depths(x.rows());
  for (int64_t token = 0; token < x.rows(); ++token)
    depths[token] = token % x.shape()[1] - (starts.empty() ? 0 : whole(starts[token]));
  return depths;
}

// The convolution.

/// Calls body(index in y, in x, in the weight) for each term of the convolution.
template <class Body>
void for_each_tap(const DeltaShape& s, const std::vector<int64_t>& depths, const Body& body) {
  for (int64_t i = 0; i < std::ssize(depths) * s.qkv_width(); ++i) {
    const int64_t token = i / s.qkv_width();
    const int64_t c = i % s.qkv_width();
    for (int64_t back = 0; back < kTaps && back <= depths[token]; ++back)
      body(i, (token - back) * s.width() + c, (c + 1) * kTaps - 1 - back);
  }
}

Vector convolved(const DeltaShape& s, const std::vector<int64_t>& depths, const Vector& x,
                 const Vector& weight) {
  Vector sums(depths.size() * s.qkv_width());
  for_each_tap(s, depths,
               [&](int64_t i, int64_t from, int64_t tap) { sums[i] += weight[tap] * x[from]; });
  return sums;
}

/// Calls body(first element, its length, its scale) for each head of queries and keys in y.
template <class Body>
void for_each_length(const DeltaShape& s, const Vector& y, const Body& body) {
  for (int64_t row = 0; row < std::ssize(y); row += s.qkv_width()) {
    for (int64_t column = 0; column < 2 * s.key_width(); column += s.key_size) {
      const double* head = &y[row + column];
      body(row + column, std::sqrt(std::inner_product(head, head + s.key_size, head, 1e-6)),
           column < s.key_width() ? 1 / std::sqrt(s.key_size) : 1);
    }
  }
}

Vector activated(Vector sums) {
  std::ranges::transform(sums, sums.begin(), silu);
  return sums;
}

Vector normalised(const DeltaShape& s, Vector y) {
  for_each_length(s, y, [&](int64_t first, double length, double scale) {
    for (int64_t i = first; i < first + s.key_size; ++i) y[i] *= scale / length;
  });
  return y;
}

void compute(const DeltaConv& op, Values& v) {
  v["y"] =
      normalised(op.shape, activated(convolved(op.shape, depths_of(op.x, v), v["x"], v["weight"])));
}

void compute(const DeltaConvBackward& op, Values& v) {
  const DeltaShape& s = op.shape;
  const std::vector<int64_t> depths = depths_of(op.x, v);
  const Vector& x = v["x"];
  const Vector& weight = v["weight"];
  const Vector sums = convolved(s, depths, x, weight);
  const Vector y = activated(sums);
  Vector d = v["dy"];
  for_each_length(s, y, [&](int64_t first, double length, double scale) {
    const double along = std::inner_product(&y[first], &y[first] + s.key_size, &d[first], 0.0);
    for (int64_t i = first; i < first + s.key_size; ++i)
      d[i] = scale * (d[i] / length - along * y[i] / std::pow(length, 3));
  });
  for (std::size_t i = 0; i < d.size(); ++i) d[i] *= silu_slope(sums[i]);
  Vector& dx = v["dx"];
  Vector& dweight = v["dweight"];
  for (int64_t token = 0; token < op.x.rows(); ++token)
    std::fill_n(&dx[token * s.width()], s.qkv_width(), 0);
  for_each_tap(s, depths, [&](int64_t i, int64_t from, int64_t tap) {
    dx[from] += d[i] * weight[tap];
    if (!dweight.empty()) dweight[tap] += d[i] * x[from];
  });
}

double objective(const DeltaConvBackward& op, Values& v) {
  compute(DeltaConv{.x = op.x, .shape = op.shape}, v);
  return dot(v["y"], v["dy"]);
}

// The delta rule. A state is Sᵀ, with a row for each of the head's values.

/// One value head at one token.
struct Token {
  Token(const DeltaShape& shape, Values& v, int64_t token, int64_t head)
      : s(shape),
        q_at(token * s.qkv_width() + s.query_column(head)),
        k_at(q_at + s.key_width()),
        v_at(token * s.qkv_width() + s.value_column(head)),
        y_at(token * s.value_width() + head * s.value_size),
        b_at(token * s.width() + s.b_column(head)),
        a_at(b_at + s.value_heads),
        qkv(v["qkv"]),
        beta(sigmoid(v["x"][b_at])),
        rate(-std::exp(v["a_log"][head])),
        step(v["x"][a_at] + v["dt_bias"][head]),
        g(rate * std::log1p(std::exp(step))) {}

  /// The product of a state, or its gradient, with the key or the query.
  [[nodiscard]] Vector read(const Vector& state, int64_t at) const {
    Vector result(s.value_size);
    for (int64_t row = 0; row < s.value_size; ++row)
      result[row] =
          std::inner_product(&qkv[at], &qkv[at] + s.key_size, &state[row * s.key_size], 0.0);
    return result;
  }

  /// Adds factor · column · (the key or the query)ᵀ.
  void write(Vector& state, double factor, const double* column, int64_t at) const {
    for (int64_t row = 0; row < s.value_size; ++row) {
      for (int64_t i = 0; i < s.key_size; ++i)
        state[row * s.key_size + i] += factor * column[row] * qkv[at + i];
    }
  }

  /// Adds factor · stateᵀ · column to a key's or a query's gradient.
  void add_grad(double* grad, double factor, const Vector& state, const double* column) const {
    for (int64_t row = 0; row < s.value_size; ++row) {
      for (int64_t i = 0; i < s.key_size; ++i)
        grad[i] += factor * column[row] * state[row * s.key_size + i];
    }
  }

  [[nodiscard]] Vector decayed(Vector state) const {
    const double decay = std::exp(g);
    for (double& value : state) value *= decay;
    return state;
  }

  [[nodiscard]] Vector error(const Vector& decayed_state) const {
    Vector result = read(decayed_state, k_at);
    for (int64_t row = 0; row < s.value_size; ++row) result[row] = qkv[v_at + row] - result[row];
    return result;
  }

  [[nodiscard]] Vector next(const Vector& before) const {
    Vector state = decayed(before);
    write(state, beta, error(state).data(), k_at);
    return state;
  }

  const DeltaShape& s;
  int64_t q_at, k_at, v_at, y_at, b_at, a_at;
  const Vector& qkv;
  double beta, rate, step, g;
};

void compute(const DeltaRule& op, Values& v) {
  const DeltaShape& s = op.shape;
  const std::vector<int64_t> depths = depths_of(op.x, v);
  Vector& y = v["y"] = Vector(op.x.rows() * s.value_width());
  Vector state;
  for (int64_t i = 0; i < s.value_heads * op.x.rows(); ++i) {
    const Token at(s, v, i % op.x.rows(), i / op.x.rows());
    if (depths[i % op.x.rows()] == 0) state.assign(s.value_size * s.key_size, 0);
    state = at.next(state);
    std::ranges::copy(at.read(state, at.q_at), &y[at.y_at]);
  }
}

/// From the gradient of the state after a token to that of the state `before` it.
void step_back(const Token& at, int64_t head, const Vector& before, Vector& dstate, Values& v) {
  Vector& dqkv = v["dqkv"];
  const double* dy = &v["dy"][at.y_at];
  const Vector decayed = at.decayed(before);
  const Vector error = at.error(decayed);
  at.add_grad(&dqkv[at.q_at], 1, at.next(before), dy);
  at.write(dstate, 1, dy, at.q_at);
  const Vector dupdate = at.read(dstate, at.k_at);
  at.add_grad(&dqkv[at.k_at], at.beta, dstate, error.data());
  at.add_grad(&dqkv[at.k_at], -at.beta, decayed, dupdate.data());
  for (int64_t row = 0; row < at.s.value_size; ++row) dqkv[at.v_at + row] = at.beta * dupdate[row];
  v["dx"][at.b_at] = dot(dupdate, error) * at.beta * (1 - at.beta);
  at.write(dstate, -at.beta, dupdate.data(), at.k_at);
  const double dg = dot(dstate, decayed);
  const double da = v["dx"][at.a_at] = dg * at.rate * sigmoid(at.step);
  if (!v["da_log"].empty()) v["da_log"][head] += dg * at.g;
  if (!v["ddt_bias"].empty()) v["ddt_bias"][head] += da;
  dstate = at.decayed(dstate);
}

void compute(const DeltaRuleBackward& op, Values& v) {
  const DeltaShape& s = op.shape;
  const std::vector<int64_t> depths = depths_of(op.x, v);
  const Vector zeros(s.value_size * s.key_size);
  for (int64_t head = 0; head < s.value_heads; ++head) {
    for (int64_t end = op.x.rows(); end > 0; end -= depths[end - 1] + 1) {
      const int64_t first = end - 1 - depths[end - 1];
      std::vector<Vector> states{zeros};
      for (int64_t token = first; token + 1 < end; ++token)
        states.push_back(Token(s, v, token, head).next(states.back()));
      Vector dstate = zeros;
      for (int64_t token = end - 1; token >= first; --token)
        step_back(Token(s, v, token, head), head, states[token - first], dstate, v);
    }
  }
}

double objective(const DeltaRuleBackward& op, Values& v) {
  compute(DeltaRule{.x = op.x, .shape = op.shape}, v);
  return dot(v["y"], v["dy"]);
}

// The gated norm.

/// Calls body(first element in y, in x, rstd) for each head of each token.
template <class Body>
void for_each_head(const DeltaShape& s, const Vector& mixed, double epsilon, const Body& body) {
  for (int64_t first = 0; first < std::ssize(mixed); first += s.value_size) {
    const double* head = &mixed[first];
    body(first, first / s.value_width() * s.width() + s.qkv_width() + first % s.value_width(),
         1 / std::sqrt(std::inner_product(head, head + s.value_size, head, 0.0) /
                           real(s.value_size) +
                       epsilon));
  }
}

void compute(const GatedNorm& op, Values& v) {
  Vector& y = v["y"] = v["mixed"];
  const Vector& x = v["x"];
  const Vector& weight = v["weight"];
  for_each_head(op.shape, v["mixed"], op.epsilon, [&](int64_t first, int64_t z, double rstd) {
    for (int64_t i = 0; i < op.shape.value_size; ++i)
      y[first + i] *= rstd * weight[i] * silu(x[z + i]);
  });
}

void compute(const GatedNormBackward& op, Values& v) {
  const int64_t size = op.shape.value_size;
  const Vector& weight = v["weight"];
  for_each_head(op.shape, v["mixed"], op.epsilon, [&](int64_t first, int64_t z, double rstd) {
    const double* mixed = &v["mixed"][first];
    const double* dy = &v["dy"][first];
    const double* gates = &v["x"][z];
    double* d = &v["dmixed"][first];
    for (int64_t i = 0; i < size; ++i) {
      v["dx"][z + i] = dy[i] * mixed[i] * rstd * weight[i] * silu_slope(gates[i]);
      if (op.dweight) v["dweight"][i] += dy[i] * mixed[i] * rstd * silu(gates[i]);
      d[i] = dy[i] * weight[i] * silu(gates[i]);
    }
    const double along = std::inner_product(d, d + size, mixed, 0.0) / real(size);
    for (int64_t i = 0; i < size; ++i) d[i] = rstd * d[i] - std::pow(rstd, 3) * along * mixed[i];
  });
}

double objective(const GatedNormBackward& op, Values& v) {
  compute(GatedNorm{.shape = op.shape, .epsilon = op.epsilon}, v);
  return dot(v["y"], v["dy"]);
}

// Generation.

/// Adds a row's token to one head's part of its slot, and gives that head's output before the norm.
Vector step_head(const DeltaStep& op, Values& v, int64_t row, int64_t head) {
  const DeltaShape& s = op.shape;
  double* slot = &v["states"][(whole(v["slots"][row]) * s.value_heads + head) * s.state_floats()];
  if (v["positions"][row] == 0) std::fill_n(slot, s.state_floats(), 0);
  // The head alone is a layer of its own, whose four tokens are its history and the newest.
  const DeltaShape one{1, 1, s.key_size, s.value_size};
  double* history = slot + s.value_size * s.key_size;
  Vector x(kTaps * one.width());
  Vector weight;
  int64_t c = 0;
  for (const Span part : {Span{s.query_column(head), s.key_size},
                          {s.key_column(head), s.key_size},
                          {s.value_column(head), s.value_size}}) {
    for (int64_t column = part.first; column < part.end(); ++column, ++c) {
      for (int64_t t = 0; t < kTaps; ++t) {
        x[t * one.width() + c] =
            t + 1 < kTaps ? history[t * s.head_channels() + c] : v["x"][row * s.width() + column];
        if (t > 0) history[(t - 1) * s.head_channels() + c] = x[t * one.width() + c];
        weight.push_back(v["conv_weight"][column * kTaps + t]);
      }
    }
  }
  x[x.size() - 2] = v["x"][row * s.width() + s.b_column(head)];
  x.back() = v["x"][row * s.width() + s.a_column(head)];
  Values own{{"x", x},
             {"qkv", normalised(one, activated(convolved(one, {0, 1, 2, 3}, x, weight)))},
             {"a_log", {v["a_log"][head]}},
             {"dt_bias", {v["dt_bias"][head]}}};
  const Token newest(one, own, kTaps - 1, 0);
  const Vector state = newest.next(Vector(slot, history));
  std::ranges::copy(state, slot);
  return newest.read(state, newest.q_at);
}

void compute(const DeltaStep& op, Values& v) {
  Values norm{{"x", v["x"]}, {"weight", v["norm_weight"]}};
  for (int64_t i = 0; i < op.x.rows() * op.shape.value_heads; ++i)
    std::ranges::copy(step_head(op, v, i / op.shape.value_heads, i % op.shape.value_heads),
                      std::back_inserter(norm["mixed"]));
  compute(GatedNorm{.shape = op.shape, .epsilon = op.epsilon}, norm);
  v["y"] = norm["y"];
}

const Registration<Reference> kReferences([] {
  return std::vector{
      reference<DeltaConv>(compute), reference<DeltaConvBackward>(compute, objective),
      reference<DeltaRule>(compute), reference<DeltaRuleBackward>(compute, objective),
      reference<GatedNorm>(compute), reference<GatedNormBackward>(compute, objective),
      reference<DeltaStep>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
