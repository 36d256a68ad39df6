#include "ops/preference.h"

namespace kiln {

std::vector<PairPlanes::Pair> PairPlanes::pairs_in(const Tensor& losses) const {
  std::vector<Pair> pairs;
  for (int64_t i = 0; i < losses.size(); ++i) {
    if (starts.as<int32_t>()[i] == i % starts.cols()) pairs.push_back({{i, 0}});
    Pair& pair = pairs.back();
    const double side = sides.as<float>()[i];
    (side > 0 ? pair.chosen : pair.rejected) -= std::abs(side) * losses.as<float>()[i];
    pair.reference += references.as<float>()[i];
    ++pair.tokens.count;
  }
  return pairs;
}

}  // namespace kiln
