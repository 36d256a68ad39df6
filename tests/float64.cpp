#include "float64.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/host_tensor.h"
#include "lab/reference.h"

namespace kiln::test {
namespace {

int64_t whole(double value) { return static_cast<int64_t>(value); }
double real(int64_t value) { return static_cast<double>(value); }

/// Gives the operands that share a name one after the other.
class ListReader {
 public:
  explicit ListReader(const Values& values) : values_(values) {}

  Vector operator()(std::string_view name, const Tensor& like) {
    const auto end = values_.at(name).begin() + (taken_[name] += like.size());
    return {end - like.size(), end};
  }

 private:
  const Values& values_;
  std::map<std::string_view, int64_t> taken_;
};

/// out (m, n) += Σ_k a(i, k) · b(k, j)
template <class A, class B>
void add_product(Vector& out, int64_t n, int64_t depth, const A& a, const B& b) {
  const int64_t m = std::ssize(out) / n;
#pragma omp parallel for
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t k = 0; k < depth; ++k) out[i * n + j] += a(i, k) * b(k, j);
    }
  }
}
auto plain(const Vector& v, int64_t cols) {
  return [&v, cols](int64_t r, int64_t c) { return v[r * cols + c]; };
}
auto flipped(const Vector& v, int64_t cols) {
  return [&v, cols](int64_t r, int64_t c) { return v[c * cols + r]; };
}

void add_linear(Vector& y, const Vector& x, const Vector& weight, const Vector& bias,
                int64_t inputs) {
  const int64_t outputs = std::ssize(weight) / inputs;
  add_product(y, outputs, inputs, plain(x, inputs), flipped(weight, inputs));
  for (int64_t i = 0; i < std::ssize(y) && !bias.empty(); ++i) y[i] += bias[i % outputs];
}
void add_input_grad(Vector& dx, const Vector& dy, const Vector& weight, const Tensor& shape) {
  add_product(dx, shape.cols(), shape.rows(), plain(dy, shape.rows()), plain(weight, shape.cols()));
}
void add_weight_grad(Vector& dweight, const Vector& dy, const Vector& x, const Tensor& shape) {
  add_product(dweight, shape.cols(), std::ssize(x) / shape.cols(), flipped(dy, shape.rows()),
              plain(x, shape.cols()));
}
void add_column_sums(Vector& sums, const Vector& matrix) {
  for (std::size_t i = 0; i < matrix.size() && !sums.empty(); ++i)
    sums[i % sums.size()] += matrix[i];
}

double gelu_argument(double x) {
  return std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
}
double gelu(double x) { return x * (1 + std::tanh(gelu_argument(x))) / 2; }
double gelu_slope(double x) {
  const double inner = std::sqrt(2 / std::numbers::pi) * (1 + 3 * 0.044715 * x * x);
  return (1 + std::tanh(gelu_argument(x)) + x * inner / std::pow(std::cosh(gelu_argument(x)), 2)) /
         2;
}

double log_sum_exp(const double* x, int64_t count) {
  const double largest = *std::max_element(x, x + count);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += std::exp(x[i] - largest);
  return largest + std::log(sum);
}

void classify(Vector& logits, const Vector& targets, Vector& losses, int64_t vocab, double scale) {
  const int64_t cols = std::ssize(logits) / std::ssize(targets);
  for (int64_t row = 0; row < std::ssize(targets); ++row) {
    double* x = &logits[row * cols];
    const int64_t target = whole(targets[row]);
    const double lse = log_sum_exp(x, vocab);
    losses[row] = target < 0 ? 0 : lse - x[target];
    for (int64_t c = 0; c < cols && scale != 0; ++c) {
      x[c] = target < 0 || c >= vocab ? 0 : scale * (std::exp(x[c] - lse) - (c == target ? 1 : 0));
    }
  }
}

/// One query of one head.
struct Query {
  int64_t index, t, seq, channels, size, first;
  DropoutMask mask;
  const Vector* given_mask;

  [[nodiscard]] int64_t in_qkv(int64_t time, int64_t third) const {
    return (first / channels + time) * 3 * channels + third * channels + first % channels;
  }
  [[nodiscard]] int64_t in_y() const { return first + t * channels; }
  [[nodiscard]] double dot(const double* a, const double* b) const {
    return std::inner_product(a, a + size, b, 0.0);
  }
  [[nodiscard]] double score(const Vector& qkv, int64_t key) const {
    return dot(&qkv[in_qkv(t, 0)], &qkv[in_qkv(key, 1)]) / std::sqrt(size);
  }
  [[nodiscard]] double kept(int64_t key) const {
    return given_mask->empty() ? mask.factor(index * seq + key) : (*given_mask)[index * seq + key];
  }
  void add(double* to, double factor, const double* from) const {
    for (int64_t i = 0; i < size; ++i) to[i] += factor * from[i];
  }
};

template <class TypedOp, class Body>
void for_each_query(const TypedOp& op, Values& v, const Body& body) {
  const int64_t seq = op.y.shape()[1];
  const int64_t channels = op.y.cols();
  const int64_t size = channels / op.heads;
  const Vector* given_mask = &v["mask"];
  const int64_t all_heads = op.y.shape()[0] * op.heads;
#pragma omp parallel for
  for (int64_t head = 0; head < all_heads; ++head) {
    const int64_t first = head / op.heads * seq * channels + head % op.heads * size;
    for (int64_t t = 0; t < seq; ++t) {
      body(Query{head * seq + t, t, seq, channels, size, first, op.dropout.mask(), given_mask});
    }
  }
}

void compute(const Embedding& op, Values& v) {
  const int64_t c = op.y.cols();
  for (int64_t i = 0; i < op.y.size(); ++i) {
    const int64_t row_size = op.tokens.cols() * c;
    const int64_t first = op.positions ? whole(v["positions"][i / row_size]) : 0;
    v["y"][i] =
        v["wte"][whole(v["tokens"][i / c]) * c + i % c] + v["wpe"][first * c + i % row_size];
  }
}

void compute(const SortTokens& op, Values& v) {
  std::multimap<double, double> sorted;
  for (int64_t i = 0; i < op.tokens.size(); ++i) sorted.emplace(v["tokens"][i], i);
  int64_t i = 0;
  for (const auto& [token, place] : sorted) {
    v["sorted"][i] = token;
    v["sorted"][op.tokens.size() + i++] = place;
  }
}

void compute(const EmbeddingBackward& op, Values& v) {
  const int64_t c = op.dy.cols();
  for (int64_t i = 0; i < op.dy.size(); ++i) {
    v["dwte"][whole(v["tokens"][i / c]) * c + i % c] += v["dy"][i];
    v["dwpe"][i % (op.tokens.cols() * c)] += v["dy"][i];
  }
}

void compute(const LayerNorm& op, Values& v) {
  const int64_t c = op.x.cols();
  Vector x = v["x"];
  for (int64_t i = 0; i < op.branch.size(); ++i) v["sum"][i] = x[i] += v["branch"][i];
  for (int64_t row = 0; row < op.x.rows(); ++row) {
    const double* values = &x[row * c];
    const double mean = v["mean"][row] = std::accumulate(values, values + c, 0.0) / real(c);
    const double variance =
        std::inner_product(values, values + c, values, 0.0) / real(c) - mean * mean;
    const double rstd = v["rstd"][row] = 1 / std::sqrt(variance + 1e-5);
    for (int64_t i = 0; i < c; ++i) {
      v["y"][row * c + i] = (values[i] - mean) * rstd * v["weight"][i] + v["bias"][i];
    }
  }
}

void compute(const LayerNormBackward& op, Values& v) {
  const int64_t c = op.x.cols();
  for (int64_t row = 0; row < op.x.rows(); ++row) {
    Vector normalised(c);
    Vector g(c);
    for (int64_t i = 0; i < c; ++i) {
      normalised[i] = (v["x"][row * c + i] - v["mean"][row]) * v["rstd"][row];
      g[i] = v["dy"][row * c + i] * v["weight"][i];
      v["dweight"][i] += v["dy"][row * c + i] * normalised[i];
    }
    const double g_mean = std::accumulate(g.begin(), g.end(), 0.0) / real(c);
    const double gx_mean =
        std::inner_product(g.begin(), g.end(), normalised.begin(), 0.0) / real(c);
    for (int64_t i = 0; i < c; ++i) {
      v["dx"][row * c + i] = v["rstd"][row] * (g[i] - g_mean - normalised[i] * gx_mean) +
                             (op.dskip ? v["dskip"][row * c + i] : 0);
    }
  }
  add_column_sums(v["dbias"], v["dy"]);
  add_column_sums(v["dx_sum"], v["dx"]);
}

void compute(const Matmul& op, Values& v) {
  add_linear(v["y"], v["x"], v["weight"], v["bias"], op.x.cols());
}
void compute(const MatmulInputGrad& op, Values& v) {
  add_input_grad(v["dx"], v["dy"], v["weight"], op.weight);
}
void compute(const MatmulWeightGrad& op, Values& v) {
  add_weight_grad(v["dweight"], v["dy"], v["x"], op.dweight);
}
void compute(const BiasGrad& /*op*/, Values& v) { add_column_sums(v["dbias"], v["dy"]); }

void compute(const Gelu& /*op*/, Values& v) {
  std::transform(v["x"].begin(), v["x"].end(), v["y"].begin(), gelu);
}
void compute(const GeluBackward& op, Values& v) {
  for (int64_t i = 0; i < op.x.size(); ++i) v["dx"][i] = v["dy"][i] * gelu_slope(v["x"][i]);
}
void compute(const MatmulGelu& op, Values& v) {
  add_linear(v["pre"], v["x"], v["weight"], v["bias"], op.x.cols());
  std::transform(v["pre"].begin(), v["pre"].end(), v["y"].begin(), gelu);
}
void compute(const MatmulGeluBackward& op, Values& v) {
  add_input_grad(v["dpre"], v["dy"], v["weight"], op.weight);
  for (int64_t i = 0; i < op.pre.size(); ++i) v["dpre"][i] *= gelu_slope(v["pre"][i]);
  add_column_sums(v["dbias"], v["dpre"]);
}

void compute(const Attention& op, Values& v) {
  const Vector& qkv = v["qkv"];
  Vector& y = v["y"];
  Vector& saved = v["lse"];
  for_each_query(op, v, [&](const Query& q) {
    Vector scores(q.t + 1);
    for (int64_t key = 0; key <= q.t; ++key) scores[key] = q.score(qkv, key);
    const double lse = log_sum_exp(scores.data(), q.t + 1);
    if (op.lse) saved[q.index] = lse;
    for (int64_t key = 0; key <= q.t; ++key) {
      q.add(&y[q.in_y()], std::exp(scores[key] - lse) * q.kept(key), &qkv[q.in_qkv(key, 2)]);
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
      const double p = std::exp(q.score(qkv, key) - lse[q.index]);
      const double dp = q.dot(dy, &qkv[q.in_qkv(key, 2)]) * q.kept(key);
      const double ds = p * (dp - delta) / std::sqrt(q.size);
      q.add(&dqkv[q.in_qkv(q.t, 0)], ds, &qkv[q.in_qkv(key, 1)]);
      q.add(&dqkv[q.in_qkv(key, 1)], ds, &qkv[q.in_qkv(q.t, 0)]);
      q.add(&dqkv[q.in_qkv(key, 2)], p * q.kept(key), dy);
    }
  });
  add_column_sums(v["dbias"], dqkv);
}

void compute(const CrossEntropy& op, Values& v) {
  classify(v["logits"], v["targets"], v["losses"], op.vocab, op.scale);
}

void compute(const HeadLoss& op, Values& v) {
  Vector logits(op.x.rows() * op.wte.rows());
  add_linear(logits, v["x"], v["wte"], {}, op.x.cols());
  classify(logits, v["targets"], v["losses"], op.vocab, op.scale);
  add_input_grad(v["dx"], logits, v["wte"], op.wte);
  add_weight_grad(v["dwte"], logits, v["x"], op.wte);
}

void compute(const Dropout& op, Values& v) {
  const DropoutMask mask = op.dropout.mask();
  for (int64_t i = 0; i < op.x.size(); ++i) v["y"][i] = v["x"][i] * mask.factor(i);
}
void compute(const Convert& /*op*/, Values& v) { v["y"] = v["x"]; }
void compute(const GlobalNorm& /*op*/, Values& v) {
  v["norm"][0] = std::sqrt(std::inner_product(v["x"].begin(), v["x"].end(), v["x"].begin(), 0.0));
}

void compute(const AdamW& op, Values& v) {
  const AdamWSettings& s = op.settings;
  const double t = real(op.clock->step + 1);
  for (int64_t i = 0; i < op.master.size(); ++i) {
    const double g = v["grad"][i] * std::min(1.0, s.clip / v["norm"][0]);
    const double m = v["m"][i] = s.beta1 * v["m"][i] + (1.0 - s.beta1) * g;
    const double square = v["v"][i] = s.beta2 * v["v"][i] + (1.0 - s.beta2) * g * g;
    const double direction = m / (1 - std::pow(s.beta1, t)) /
                             (std::sqrt(square / (1 - std::pow(s.beta2, t))) + s.epsilon);
    const double decay = v["decays"][i / kParameterGranule] * s.weight_decay;
    v["master"][i] -= op.clock->learning_rate * (direction + decay * v["master"][i]);
  }
  v["rounded"] = v["master"];
}

Vector orthogonalised(Vector x, int64_t rows, int64_t cols) {
  const double norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
  for (double& value : x) value /= norm;
  const bool tall = rows > cols;
  const int64_t side = std::min(rows, cols);
  for (int step = 0; step < 5; ++step) {
    Vector gram(side * side);
    Vector polynomial(side * side);
    if (tall) add_product(gram, side, rows, flipped(x, cols), plain(x, cols));
    if (!tall) add_product(gram, side, cols, plain(x, cols), flipped(x, cols));
    add_product(polynomial, side, side, plain(gram, side), flipped(gram, side));
    for (int64_t i = 0; i < side * side; ++i)
      polynomial[i] = (i % (side + 1) == 0 ? 3.4445 : 0) - 4.775 * gram[i] + 2.0315 * polynomial[i];
    Vector next(x.size());
    add_product(next, cols, side, plain(tall ? x : polynomial, side),
                plain(tall ? polynomial : x, cols));
    x = next;
  }
  return x;
}

void compute(const Muon& op, Values& v) {
  const double momentum = op.settings.momentum;
  const double rate = double{op.clock->learning_rate} * op.settings.rate_factor;
  const double clipping = std::min(1.0, op.shared.clip / v["norm"][0]);
  for (int64_t first = op.offset; first < op.master.size(); first += op.master.cols()) {
    const double* grad = &v["grad"][first];
    double* m = &v["m"][first];
    double* master = &v["master"][first];
    Vector x(op.rows * op.cols);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      m[i] = std::lerp(grad[i] * clipping, m[i], momentum);
      x[i] = std::lerp(grad[i] * clipping, m[i], momentum);
    }
    x = orthogonalised(x, op.rows, op.cols);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      master[i] -= rate * (op.shared.weight_decay * master[i] +
                           0.2 * std::sqrt(std::max(op.rows, op.cols)) * x[i]);
    }
    if (op.rounded) std::copy_n(master, x.size(), &v["rounded"][first]);
  }
}

void fill_cast(const Fp8Tensor& cast, const Vector& x, int64_t cols, Values& v) {
  const int64_t rows = std::ssize(x) / cols;
  Vector& by_rows = v["rows"] = x;
  Vector& by_columns = v["columns"] = x;
  const double factor = v["scale"][1];
  double& seen = v["seen"][0];
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    const int64_t place = cast.interleaved ? interleaved_place(i / cols, rows) : i / cols;
    by_rows[i] = by_columns[i % cols * rows + place] = x[i] * factor;
    seen = std::max(seen, std::abs(x[i]));
  }
}

void add_fp8_product(Vector& y, const Fp8Product& product, Values& v) {
  Vector a = v["a"];
  const double factor = v["a_scale"][1] * v["b_scale"][1];
  for (double& value : a) value /= factor;
  add_linear(y, a, v["b"], v["bias"], product.a.cols());
}

void compute(const Fp8Cast& op, Values& v) { fill_cast(op.cast, v["x"], op.x.cols(), v); }
void compute(const Fp8Matmul& op, Values& v) { add_fp8_product(v["y"], op.product, v); }

void compute(const Fp8MatmulGelu& op, Values& v) {
  add_fp8_product(v["pre"], op.product, v);
  Vector y = v["pre"];
  std::transform(y.begin(), y.end(), y.begin(), gelu);
  fill_cast(op.cast, y, op.pre.cols(), v);
}

void compute(const Fp8MatmulGeluBackward& op, Values& v) {
  Vector dpre(op.pre.size());
  add_fp8_product(dpre, op.product, v);
  for (int64_t i = 0; i < op.pre.size(); ++i) dpre[i] *= gelu_slope(v["pre"][i]);
  add_column_sums(v["dbias"], dpre);
  fill_cast(op.cast, dpre, op.pre.cols(), v);
}

void compute(const Fp8LayerNorm& op, Values& v) {
  v["y"].resize(op.plain.x.size());
  compute(op.plain, v);
  fill_cast(op.cast, v["y"], op.plain.x.cols(), v);
}

void compute(const Fp8LayerNormBackward& op, Values& v) {
  compute(op.plain, v);
  fill_cast(op.cast, v["dx"], op.plain.x.cols(), v);
}

void compute(const Fp8AttentionBackward& op, Values& v) {
  v["dqkv"].resize(op.plain.qkv.size());
  compute(op.plain, v);
  fill_cast(op.cast, v["dqkv"], op.plain.qkv.cols(), v);
}

void compute(const Fp8Rescale& op, Values& v) {
  for (int64_t i = 0; i < op.seen.cols(); ++i) {
    double* scale = &v["scales"][i * kScaleFloats];
    double peak = op.keep * scale[2];
    for (int64_t at = i; at < op.seen.size(); at += op.seen.cols())
      peak = std::max(peak, v["seen"][at]);
    const double factor = std::exp2(std::ceil(std::log2(64 / peak)));
    std::ranges::copy(Vector{1 / factor, factor, peak, 0}, scale);
  }
}

void compute(const OutlierCheck& op, Values& v) {
  const double loss =
      std::accumulate(v["losses"].begin(), v["losses"].end(), 0.0) / real(op.losses.size());
  const int64_t place = whole(v["seen"][0]++) % kOutlierWindow;
  for (int64_t which = 0; which < 2; ++which) {
    double* ring = &v["windows"][which * kOutlierWindow];
    ring[place] = which == 0 ? loss : v["norm"][0];
    const double mean = std::accumulate(ring, ring + kOutlierWindow, 0.0) / kOutlierWindow;
    const double square =
        std::inner_product(ring, ring + kOutlierWindow, ring, 0.0) / kOutlierWindow;
    v["z"][which] = (ring[place] - mean) / std::sqrt(square - mean * mean);
  }
  v["admitted"] = v["norm"];
}

void compute(const DecodeMatmul& op, Values& v) {
  Values norm{{"x", v["x"]},
              {"branch", v["branch"]},
              {"weight", v["norm_weight"]},
              {"bias", v["norm_bias"]}};
  for (const char* name : {"sum", "y", "mean", "rstd"}) norm[name] = v["x"];
  if (op.norm_weight) compute(LayerNorm{op.x, op.branch, {}, {}, {}, {}, {}, {}}, norm);
  v["sum"] = norm["sum"];
  add_linear(v["y"], norm["y"], v["weight"], v["bias"], op.x.cols());
  for (double& y : v["y"]) y = op.gelu ? gelu(y) : y;
}

void compute(const FillCache& op, Values& v) {
  const int64_t c = op.qkv.cols() / 3;
  const int64_t seq = op.qkv.shape()[1];
  for (int64_t i = 0; i < op.cache.shape()[0] * seq; ++i) {
    std::copy_n(&v["qkv"][(3 * (i % op.qkv.rows()) + 1) * c], 2 * c,
                &v["cache"][(i / seq * op.cache.shape()[1] + i % seq) * 2 * c]);
  }
}

void compute(const DecodeAttention& op, Values& v) {
  const int64_t c = op.y.cols();
  const int64_t size = c / op.heads;
  for (int64_t row = 0; row < op.y.rows(); ++row) {
    const int64_t position = whole(v["positions"][row]);
    const double* qkv = &v["qkv"][row * 3 * c];
    double* cache = &v["cache"][row * op.cache.shape()[1] * 2 * c];
    std::copy_n(qkv + c, 2 * c, cache + position * 2 * c);
    for (int64_t first = 0; first < c; first += size) {
      Vector scores;
      for (int64_t t = 0; t <= position; ++t) {
        scores.push_back(
            std::inner_product(qkv + first, qkv + first + size, cache + t * 2 * c + first, 0.0) /
            std::sqrt(size));
      }
      const double lse = log_sum_exp(scores.data(), position + 1);
      double* y = &v["y"][row * c + first];
      for (int64_t i = 0; i < (position + 1) * size; ++i) {
        y[i % size] +=
            std::exp(scores[i / size] - lse) * cache[(i / size * 2 + 1) * c + first + i % size];
      }
    }
  }
}

void compute(const DecodeModel& op, Values& v) {
  ListReader next(v);
  Vector stream = v["x"];
  const auto normalised = [&](const Affine& w) {
    Values norm{{"weight", next("norm_weight", w.weight)}, {"bias", next("norm_bias", w.bias)}};
    for (const char* name : {"x", "y", "mean", "rstd"}) norm[name] = stream;
    compute(LayerNorm{op.x, {}, {}, {}, {}, {}, {}, {}}, norm);
    return norm["y"];
  };
  const auto add = [&](Vector& y, const Vector& x, const Affine& w) {
    y.resize(op.x.rows() * w.weight.rows());
    add_linear(y, x, next("weight", w.weight), next("bias", w.bias), w.weight.cols());
  };
  auto cache = v["cache"].begin();
  for (const Block& w : op.blocks) {
    Values attention{{"positions", v["positions"]},
                     {"cache", next("cache", op.caches[0])},
                     {"y", Vector(stream.size())}};
    add(attention["qkv"], normalised(w.ln1), w.qkv);
    compute(DecodeAttention{{}, {}, op.caches[0], op.x, op.heads}, attention);
    cache = std::copy(attention["cache"].begin(), attention["cache"].end(), cache);
    add(stream, attention["y"], w.proj);
    Vector hidden;
    add(hidden, normalised(w.ln2), w.up);
    std::transform(hidden.begin(), hidden.end(), hidden.begin(), gelu);
    add(stream, hidden, w.down);
  }
  add_linear(v["logits"], normalised(op.lnf), v["wte"], {}, op.x.cols());
}

int64_t pick(Vector logits, const Sampling& s, double draw) {
  if (s.temperature == 0) return std::max_element(logits.begin(), logits.end()) - logits.begin();
  Vector best = logits;
  std::sort(best.rbegin(), best.rend());
  const auto weight_above = [&, top = best[0]](double floor, double logit) {
    return logit < floor ? 0 : std::exp((logit - top) / s.temperature);
  };
  const auto mass_above = [&](double floor) {
    double mass = 0;
    for (const double logit : best) mass += weight_above(floor, logit);
    return mass;
  };
  double floor = s.top_k > 0 && s.top_k < std::ssize(best) ? best[s.top_k - 1] : best.back();
  const double wanted = s.top_p * mass_above(floor);
  floor = *std::partition_point(best.begin(), best.end(),
                                [&](double logit) { return mass_above(logit) < wanted; });
  for (double& logit : logits) logit = weight_above(floor, logit);
  std::partial_sum(logits.begin(), logits.end(), logits.begin());
  return std::upper_bound(logits.begin(), logits.end(), draw * logits.back()) - logits.begin();
}

void compute(const Sample& op, Values& v) {
  for (int64_t row = 0; row < op.logits.rows(); ++row) {
    const double* logits = &v["logits"][row * op.logits.cols()];
    const int64_t place = row * op.draws.cols() + whole(v["positions"][row]++) % op.draws.cols();
    v["tokens"][row] = v["history"][place] =
        real(pick({logits, logits + op.vocab}, op.sampling, v["draws"][place]));
  }
}

Vector widened(const Tensor& host) {
  const auto widen = [](auto values) { return Vector(values.begin(), values.end()); };
  if (host.dtype() == DType::kI32) return widen(elements<int32_t>(host));
  return host.dtype() == DType::kU8 ? widen(elements<uint8_t>(host)) : widen(elements<float>(host));
}

}  // namespace

Values values_of(Backend& backend, const Op& op) {
  Op host = lab::host_copy(backend, op);
  Values values;
  for (const Operand& operand : operands_of(host))
    std::ranges::copy(widened(*operand.tensor), std::back_inserter(values[operand.name]));
  return values;
}

void apply_in_float64(const Op& op, Values& values) {
  std::visit([&](const auto& typed) { compute(typed, values); }, op);
}

void expect_outputs(Backend& backend, Op op, const Values& expected) {
  ListReader next(expected);
  for (const Operand& operand : operands_of(op)) {
    if (operand.access == Access::kRead) continue;
    const Tensor found = backend.download(*operand.tensor);
    const Vector wanted = next(operand.name, found);
    if (!is_real(found.dtype())) {
      EXPECT_EQ(widened(found), wanted) << operand.name;
      continue;
    }
    const Tensor narrowed = host_tensor(found.shape());
    std::copy(wanted.begin(), wanted.end(), narrowed.as<float>());
    const double tolerance = lab::tolerance_for(op, operand.name);
    const lab::Comparison result = lab::compare_to_scale(found, narrowed, tolerance);
    EXPECT_TRUE(result.passed) << operand.name << ": " << result.mismatches
                               << " mismatches, largest " << result.max_error << ", RMSE "
                               << result.rmse << ", tolerance " << tolerance;
  }
}

}  // namespace kiln::test
