#include "ops/cross_entropy.h"
#include "core/host_tensor.h"
#include "lab/cases/maker.h"
#include "lab/verify.h"
#include "ops/divergence.h"
#include "ops/softcap.h"

namespace kiln::lab {
namespace {

/// The rows of one chunk of the head.
int64_t rows_of(const Maker& m) { return head_chunk_rows(m.s.batch * m.s.seq, m.padded_vocab()); }

/// The last is not scored, if there are several.
Tensor targets(Maker& m) {
  const Tensor host = random_tokens({rows_of(m)}, m.s.vocab, m.next_random());
  if (host.size() > 1) elements<int32_t>(host).back() = kNoTarget;
  return m.upload(host);
}

template <bool WithGradient>
CrossEntropy cross_entropy(Maker& m) {
  const int64_t rows = rows_of(m);
  return {.logits = m.normal({rows, m.padded_vocab()}, 3),
          .targets = targets(m),
          .loss_weights = WithGradient ? m.uniform({rows}) : Tensor(),
          .losses = m.blank({rows}, DType::kF32),
          .vocab = m.s.vocab};
}

/// Which of the head's rows train.
enum class Trained : uint8_t { kAll, kNone, kSelected };

template <Trained Rows>
HeadLoss head(Maker& m) {
  const int64_t rows = rows_of(m);
  const int64_t channels = m.s.channels;
  const int64_t trained = Rows == Trained::kSelected ? 8 : m.padded_vocab();
  return {.x = m.normal({rows, channels}),
          .weight = m.matrix(m.padded_vocab(), channels),
          .targets = targets(m),
          .loss_weights = m.uniform({rows}),
          .losses = m.blank({rows}, DType::kF32),
          .dx = m.blank({rows, channels}),
          .dweight = Rows == Trained::kNone ? Tensor() : m.gradient({trained, channels}),
          .vocab = m.s.vocab,
          .accumulate = m.s.accumulate,
          .selector = Rows == Trained::kSelected ? m.matrix(m.padded_vocab(), trained) : Tensor()};
}

HeadLoss head_for_scores(Maker& m) {
  HeadLoss op = head<Trained::kNone>(m);
  op.loss_weights = op.dx = {};
  op.accumulate = false;
  return op;
}

template <Trained Rows>
Fp8HeadLoss fp8_head(Maker& m) {
  HeadLoss plain = head<Rows>(m);
  // A few likely tokens then weigh as much in the gradient as the target does.
  plain.x = m.normal(plain.x.shape(), 3);
  Fp8Tensor cast = m.cast(plain.weight.shape(), DType::kE4M3);
  cast.scale = m.scale(32);
  cast.interleaved = false;
  m.ran(Fp8Cast{plain.weight, cast});
  return {plain, cast.columns, cast.scale};
}

/// The cap is so low that many logits come near it.
template <auto Make>
auto capped(Maker& m) {
  auto op = Make(m);
  op.cap = 2;
  return op;
}

Softcap softcap(Maker& m) {
  return {m.normal({m.s.batch, m.padded_vocab()}, 3, 0, DType::kF32), 2};
}

/// β is in quarters. The teacher has more padding.
template <int Quarters, bool WithGradient = true>
Divergence divergence(Maker& m) {
  const Shape shape{std::min<int64_t>(rows_of(m), 1024), m.padded_vocab()};
  return {.logits = m.normal(shape, 2, 0, DType::kF32),
          .teacher_logits = m.normal(shape.with(1, shape[1] + 3), 3, 0, DType::kF32),
          .targets = targets(m).slice(rows_of(m) - shape[0], shape[0]),
          .loss_weights = WithGradient ? m.uniform({shape[0]}) : Tensor(),
          .losses = m.blank({shape[0]}, DType::kF32),
          .dlogits = WithGradient ? m.blank(shape) : Tensor(),
          .vocab = m.s.vocab,
          .form = {Quarters / 4.0F},
          .cap = Quarters == 1 ? 3.0F : 0};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(cross_entropy<true>, "with gradient"),
                     make_case(cross_entropy<false>, "loss only"),
                     make_case(capped<cross_entropy<true>>, "capped"),
                     make_case(softcap),
                     make_case(divergence<0>, "forward KL"),
                     make_case(divergence<4>, "reverse KL"),
                     make_case(divergence<1>, "mixed, capped"),
                     make_case(divergence<2, false>, "loss only"),
                     make_case(head<Trained::kAll>),
                     make_case(capped<head<Trained::kAll>>, "capped"),
                     make_case(head<Trained::kNone>, "frozen"),
                     make_case(head<Trained::kSelected>, "a few rows"),
                     make_case(head_for_scores, "loss only"),
                     make_case(capped<head_for_scores>, "loss only, capped"),
                     make_case(fp8_head<Trained::kAll>),
                     make_case(fp8_head<Trained::kNone>, "frozen"),
                     make_case(fp8_head<Trained::kSelected>, "a few rows")};
});

}  // namespace
}  // namespace kiln::lab
