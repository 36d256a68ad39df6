#include "ops/adapter.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

/// For each element of the stacked blocks, where it lies in the matrix.
std::vector<int64_t> places_in(int64_t cols, const BlockRows& blocks) {
  std::vector<int64_t> places;
  const int64_t width = cols / blocks.count;
  for (int64_t block = 0; block < blocks.count; ++block) {
    for (int64_t row = blocks.rows[block].first; row < blocks.rows[block].end(); ++row) {
      for (int64_t i = 0; i < width; ++i) places.push_back(row * cols + block * width + i);
    }
  }
  return places;
}

void compute(const BlockDiagonal& op, Values& v) {
  const std::vector<int64_t> places = places_in(op.matrix.cols(), op.places);
  for (std::size_t i = 0; i < places.size(); ++i)
    v["matrix"][places[i]] = op.factor * v["blocks"][i];
}

void compute(const BlockDiagonalBackward& op, Values& v) {
  const std::vector<int64_t> places = places_in(op.dmatrix.cols(), op.places);
  for (std::size_t i = 0; i < places.size(); ++i)
    v["dblocks"][i] += op.factor * v["dmatrix"][places[i]];
}

double objective(const BlockDiagonalBackward& op, Values& v) {
  v["matrix"] = Vector(op.dmatrix.size());
  compute(BlockDiagonal{op.dblocks, op.dmatrix, op.places, op.factor}, v);
  return dot(v["matrix"], v["dmatrix"]);
}

void add_term(const LowRankTerm& term, bool is_gradient, Values& v) {
  is_gradient ? add_input_grad(v["y"], v["left"], v["right"], term.right)
              : add_linear(v["y"], v["left"], v["right"], {}, term.left.cols());
}

void compute(const AdaptedMatmul& op, Values& v) {
  op.is_gradient ? add_input_grad(v["y"], v["x"], v["weight"], op.weight)
                 : add_linear(v["y"], v["x"], v["weight"], v["bias"], op.x.cols());
  add_term(op.term, op.is_gradient, v);
}

void compute(const Fp8AdaptedMatmul& op, Values& v) {
  add_fp8_product(v["y"], op.product, v);
  add_term(op.term, op.is_gradient, v);
}

void compute(const AdapterForward& op, Values& v) {
  add_linear(v["low_rank"], v["x"], v["a"], {}, op.x.cols());
  if (op.cast) fill_cast(op.cast, v["x"], op.x.cols(), v);
}

/// Calls body(index in dy, index in low_rank, index in b) for each term of low_rank · Mᵀ.
template <class Body>
void for_each_term(const AdapterBackward& op, const Body& body) {
  const int64_t width = op.low_rank.cols();
  const int64_t outputs = op.dy.cols();
  const std::vector<int64_t> places = places_in(width, op.places);
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    for (int64_t row = 0, rows = op.dy.rows(); row < rows; ++row)
      body(row * outputs + places[i] / width, row * width + places[i] % width, i);
  }
}

void compute(const AdapterBackward& op, Values& v) {
  const Vector& dy = v["dy"];
  const Vector& low_rank = v["low_rank"];
  const Vector& b = v["b"];
  Vector& dlow_rank = v["dlow_rank"];
  Vector& db = v["db"];
  for_each_term(op, [&](int64_t in_dy, int64_t in_low_rank, int64_t in_b) {
    dlow_rank[in_low_rank] += op.factor * dy[in_dy] * b[in_b];
    db[in_b] += op.factor * dy[in_dy] * low_rank[in_low_rank];
  });
  if (op.cast) fill_cast(op.cast, dy, op.dy.cols(), v);
}

double objective(const AdapterBackward& op, Values& v) {
  const Vector& dy = v["dy"];
  const Vector& low_rank = v["low_rank"];
  const Vector& b = v["b"];
  double sum = 0;
  for_each_term(op, [&](int64_t in_dy, int64_t in_low_rank, int64_t in_b) {
    sum += op.factor * low_rank[in_low_rank] * b[in_b] * dy[in_dy];
  });
  return sum;
}

const Registration<Reference> kReferences([] {
  return std::vector{
      reference<BlockDiagonal>(compute),  reference<BlockDiagonalBackward>(compute, objective),
      reference<AdaptedMatmul>(compute),  reference<Fp8AdaptedMatmul>(compute),
      reference<AdapterForward>(compute), reference<AdapterBackward>(compute, objective)};
});

}  // namespace

}  // namespace kiln::lab::float64
