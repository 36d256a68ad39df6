#include <cmath>

#include "core/host_tensor.h"
#include "lab/cases/maker.h"
#include "lab/verify.h"
#include "ops/embedding.h"

namespace kiln::lab {
namespace {

enum class Tokens : uint8_t { kUniform, kText, kRepeated };

Tensor tokens(Maker& m, Tokens kind) {
  const CaseShape& s = m.s;
  const Random random = m.next_random();
  const Tensor host = random_tokens({s.batch, s.seq}, s.vocab, random);
  const std::span<int32_t> ids = elements<int32_t>(host);
  for (std::size_t i = 0; i < ids.size() && kind != Tokens::kUniform; ++i) {
    if (kind == Tokens::kRepeated) {
      ids[i] = ids[0];
    } else if (s.text != nullptr) {
      s.text->read(static_cast<int64_t>(i) % s.text->size(), ids.subspan(i, 1));
    } else {
      ids[i] = static_cast<int32_t>(std::pow(s.vocab + 1, random.uniform(i))) - 1;
    }
  }
  return m.upload(host);
}

template <bool WithPositions>
Embedding embedding(Maker& m) {
  return {tokens(m, Tokens::kText), m.normal({m.padded_vocab(), m.s.channels}),
          WithPositions ? m.normal({m.s.seq, m.s.channels}) : Tensor(),
          m.blank(m.activation(m.s.channels))};
}

Embedding packed(Maker& m) {
  Embedding op = embedding<true>(m);
  op.positions = m.sequence_starts();  // Any places in a row will do.
  return op;
}

/// Each row has one token, near the end of T.
Embedding decoding(Maker& m) {
  const CaseShape& s = m.s;
  const Embedding op = embedding<true>(m);
  return {op.tokens.flat().slice(0, s.batch).reshape({s.batch, 1}), op.wte, op.wpe,
          m.blank({s.batch, 1, s.channels}), m.counts(s.batch, s.seq - 1)};
}

template <Tokens Kind = Tokens::kText>
SortTokens sort_tokens(Maker& m) {
  return {tokens(m, Kind), m.blank({2, m.s.batch * m.s.seq}, DType::kI32), m.s.vocab};
}

/// The scatter variants need fp32 gradients, so the cases that compare variants have those.
template <Tokens Kind, bool Fp32Gradients>
EmbeddingBackward backward(Maker& m) {
  const CaseShape& s = m.s;
  const SortTokens sort = m.ran(sort_tokens<Kind>(m));
  const DType dtype = Fp32Gradients ? DType::kF32 : s.grad_dtype;
  const int64_t context = s.seq + s.seq % 2;  // At an odd length, one position goes unused.
  return {sort.tokens,
          sort.sorted,
          m.normal(m.activation(s.channels)),
          m.normal({m.padded_vocab(), s.channels}, 1, 0, dtype),
          m.normal({context, s.channels}, 1, 0, dtype),
          s.accumulate};
}

template <Tensor EmbeddingBackward::* Gradient>
EmbeddingBackward backward_without(Maker& m) {
  EmbeddingBackward op = backward<Tokens::kText, false>(m);
  op.*Gradient = {};
  return op;
}

const Registration<Case> kCases([] {
  return std::vector{make_case(embedding<true>),
                     make_case(embedding<false>, "tokens only"),
                     make_case(packed, "packed"),
                     make_case(decoding, "decoding"),
                     make_case(sort_tokens<>),
                     make_case(backward<Tokens::kText, false>, "text"),
                     make_case(backward<Tokens::kText, true>, "text, fp32 gradient"),
                     make_case(backward<Tokens::kUniform, true>, "uniform, fp32 gradient"),
                     make_case(backward<Tokens::kRepeated, true>, "repeated, fp32 gradient"),
                     make_case(backward_without<&EmbeddingBackward::dwpe>, "text, tokens only"),
                     make_case(backward_without<&EmbeddingBackward::dwte>, "positions only")};
});

}  // namespace
}  // namespace kiln::lab
