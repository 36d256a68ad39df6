#include "ops/expert_rows.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const GroupPicks& op, Values& v) {
  std::ranges::fill(v["sources"], kIdleRow);
  const Vector& picks = v["picks"];
  int64_t row = 0;
  for (int64_t expert = 0; expert + 1 < op.starts.size(); ++expert) {
    for (int64_t pick = 0; pick < op.picks.size(); ++pick) {
      if (whole(picks[pick]) != expert) continue;
      v["places"][pick] = real(row);
      v["sources"][row++] = real(pick);
    }
    row = round_up(row, op.granule);
    v["starts"][expert + 1] = real(row);
  }
}

void compute(const GatherRows& op, Values& v) {
  const int64_t cols = op.y.cols();
  for (int64_t row = 0; row < op.y.rows(); ++row) {
    if (const int64_t source = whole(v["sources"][row]); source != kIdleRow)
      std::copy_n(&v["x"][source / op.picks * cols], cols, &v["y"][row * cols]);
  }
}

void compute(const CombineRows& op, Values& v) {
  const int64_t cols = op.y.cols();
  Vector& y = v["y"] = biased(v["y"], v["addend"]);
  for (int64_t pick = 0; pick < op.places.size(); ++pick) {
    const double* x = &v["x"][whole(v["places"][pick]) * cols];
    const Vector bias =
        op.gated.bias ? rows_of(v["bias"], cols, {whole(v["picks"][pick]), 1}) : Vector(cols);
    const double gate = op.gated.bias ? v["gates"][pick] : 0;
    for (int64_t i = 0; i < cols; ++i)
      y[pick / op.places.cols() * cols + i] += x[i] + gate * bias[i];
  }
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<GroupPicks>(compute), reference<GatherRows>(compute),
                     reference<CombineRows>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
