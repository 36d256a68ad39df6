#include "ops/mixed_adapters.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

constexpr int64_t kAdapters = 3;
constexpr int64_t kTokens = 8;

/// Row 0 has the last adapter, and the rows from `kAdapters` on have none.
Tensor adapters_of_rows(const Maker& m) { return m.counts(m.s.batch, kAdapters); }

/// The ids fall from kTokens − 1. Row 0's adapter has the first of them.
OwnedTokens owned_tokens(const Maker& m) {
  return {m.counts(kTokens, kTokens - 1), m.counts(kTokens, kAdapters)};
}

KeepOwnColumns keep_columns(Maker& m) {
  constexpr int64_t kRank = 48;
  return {adapters_of_rows(m), m.integers({kAdapters * kRank}, 1, kAdapters),
          m.normal({m.s.batch, kAdapters * kRank})};
}

PlaceOwnEmbeddings place_embeddings(Maker& m) {
  return {adapters_of_rows(m), m.counts(m.s.batch, kTokens - 1), owned_tokens(m),
          m.normal({kTokens, m.s.channels}), m.normal({m.s.batch, m.s.channels})};
}

PlaceOwnLogits place_logits(Maker& m) {
  return {adapters_of_rows(m), owned_tokens(m), m.normal({m.s.batch, kTokens}, 1, 0, DType::kF32),
          m.normal({m.s.batch, m.padded_vocab()}, 1, 0, DType::kF32)};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(keep_columns), make_case(place_embeddings), make_case(place_logits)};
});

}  // namespace
}  // namespace kiln::lab
