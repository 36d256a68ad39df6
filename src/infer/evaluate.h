#pragma once

#include "data/document_mask.h"
#include "data/examples.h"
#include "data/token_stream.h"
#include "distributed/process_group.h"
#include "model/transformer.h"

namespace kiln {

struct Evaluation {
  double loss = 0;     ///< The mean, in nats.
  int64_t tokens = 0;  ///< How many were scored.
};

/// A function like `compute_losses`.
using TokenLosses = std::function<Tensor(Executor&, const Weights&, const Batch&)>;

/// The losses of a batch of host rows, on the host. A dry run only takes the memory.
[[nodiscard]] Tensor losses_of(Executor& executor, const Weights& weights, const Batch& host,
                               const TokenLosses& loss = compute_losses);

/// Scores each token after the first once, in consecutive windows of `seq`, `batch` at a time.
/// The group's ranks split the windows. A dry run only takes the memory.
[[nodiscard]] Evaluation evaluate(Executor& executor, const Weights& weights,
                                  const TokenStream& stream, int64_t batch, int64_t seq,
                                  const distributed::ProcessGroup& group = {},
                                  const std::optional<DocumentMask>& mask = {},
                                  const TokenLosses& loss = compute_losses);

/// The loss on the scored tokens of examples, which are packed into rows of `seq`.
[[nodiscard]] Evaluation evaluate(Executor& executor, const Weights& weights,
                                  const Examples& examples, int64_t batch, int64_t seq,
                                  const distributed::ProcessGroup& group = {},
                                  const TokenLosses& loss = compute_losses);

/// The bytes of text that those two score, for bits per byte. A special token has none. It is 0 if
/// the tokens' text is not known.
[[nodiscard]] int64_t scored_bytes(const TokenStream& stream, const Tokenizer& tokenizer);
[[nodiscard]] int64_t scored_bytes(const Examples& examples);

}  // namespace kiln
