#pragma once

#include "data/token_stream.h"
#include "distributed/process_group.h"
#include "model/transformer.h"

namespace kiln {

struct Evaluation {
  double loss = 0;     ///< The mean, in nats.
  int64_t tokens = 0;  ///< How many were scored.
};

/// Runs host rows through `device`, a batch of their shape, and returns their losses on the host.
[[nodiscard]] Tensor losses_of(Ops& op, const Weights& weights, const Batch& device,
                               const Tensor& tokens, const Tensor& targets);

/// Scores each token after the first once, in consecutive windows of `seq`, `batch` at a time.
/// The team's ranks split the windows. A dry run only takes the memory.
[[nodiscard]] Evaluation evaluate(Ops& op, const Weights& weights, const TokenStream& stream,
                                  int64_t batch, int64_t seq,
                                  const distributed::ProcessGroup& group = {});

}  // namespace kiln
