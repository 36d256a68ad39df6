#include "ops/embedding.h"

#include "lab/float64/arithmetic.h"

namespace kiln::lab::float64 {
namespace {

void compute(const Embedding& op, Values& v) {
  const int64_t c = op.y.cols();
  for (int64_t i = 0; i < op.y.size(); ++i) {
    const int64_t position = op.positions ? whole(v["positions"][i / c]) : i / c % op.tokens.cols();
    v["y"][i] = (op.wte ? v["wte"][whole(v["tokens"][i / c]) * c + i % c] : 0) +
                (op.wpe ? v["wpe"][position * c + i % c] : 0);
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
    if (op.dwte) v["dwte"][whole(v["tokens"][i / c]) * c + i % c] += v["dy"][i];
    if (op.dwpe) v["dwpe"][i % (op.tokens.cols() * c)] += v["dy"][i];
  }
}

double objective(const EmbeddingBackward& op, Values& v) {
  v["y"] = v["dy"];
  compute(Embedding{op.tokens, op.dwte, op.dwpe, op.dy}, v);
  return dot(v["y"], v["dy"]);
}

const Registration<Reference> kReferences([] {
  return std::vector{reference<Embedding>(compute), reference<SortTokens>(compute),
                     reference<EmbeddingBackward>(compute, objective)};
});

}  // namespace
}  // namespace kiln::lab::float64
