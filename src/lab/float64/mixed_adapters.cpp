#include "ops/mixed_adapters.h"
#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const KeepOwnColumns& op, Values& v) {
  const int64_t cols = op.x.cols();
  for (int64_t i = 0; i < op.x.size(); ++i)
    v["x"][i] *= v["owners"][i % cols] == v["adapters"][i / cols] ? 1 : 0;
}

void compute(const PlaceOwnEmbeddings& op, Values& v) {
  const int64_t cols = op.x.cols();
  std::map<std::pair<double, double>, Vector> trained;
  for (int64_t k = 0; k < op.rows.rows(); ++k)
    trained[{v["owners"][k], v["ids"][k]}] = rows_of(v["rows"], cols, {k, 1});
  for (int64_t row = 0; row < op.x.rows(); ++row)
    std::ranges::copy(trained[{v["adapters"][row], v["tokens"][row]}], &v["x"][row * cols]);
}

void compute(const PlaceOwnLogits& op, Values& v) {
  const int64_t count = op.own.cols();
  for (int64_t i = 0; i < op.own.size(); ++i) {
    if (v["owners"][i % count] == v["adapters"][i / count])
      v["logits"][i / count * op.logits.cols() + whole(v["ids"][i % count])] = v["own"][i];
  }
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<KeepOwnColumns>(compute), reference<PlaceOwnEmbeddings>(compute),
                     reference<PlaceOwnLogits>(compute)};
});

}  // namespace
}  // namespace kiln::lab::float64
