#include "infer/evaluate.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/host_tensor.h"
#include "data/example_loader.h"
#include "ops/cross_entropy.h"
#include "system/status_line.h"

namespace kiln {
namespace {

/// Over each token after the first.
double summed_loss(Executor& executor, const Weights& weights, const TokenStream& stream,
                   int64_t batch, int64_t seq, const std::optional<DocumentMask>& mask,
                   const TokenLosses& loss) {
  const int64_t scored = stream.size() - 1;
  const Tensor tokens = host_tensor({std::min(batch, ceil_div(scored, seq)), seq}, DType::kI32);
  const Tensor targets = host_tensor(tokens.shape(), DType::kI32);
  const auto score = [&, rows = Batch{tokens, targets}] {
    return losses_of(executor, weights, mask ? mask->applied_to(rows) : rows, loss);
  };
  if (executor.dry()) {
    std::ignore = score();
    return 0;
  }
  double total = 0;
  StatusLine status;
  for (int64_t first = 0; first < scored; first += tokens.size()) {
    // The last batch is padded. Attention is causal, so padding changes nothing before it.
    const int64_t count = std::min(tokens.size(), scored - first);
    std::fill_n(targets.as<int32_t>(), targets.size(), kNoTarget);
    stream.read(first, elements<int32_t>(tokens).first(count));
    stream.read(first + 1, elements<int32_t>(targets).first(count));
    const Tensor losses = score();
    total = std::accumulate(losses.as<float>(), losses.as<float>() + count, total);
    if (first + count < scored)
      status.update(fmt::format("evaluating: {} of {} tokens", first + count, scored));
  }
  return total;
}

int64_t bytes_of_token(int32_t id, const Vocabulary& known) {
  const bool is_special =
      id == known.end_of_text || (id < std::ssize(known.special) && known.special[id]);
  return is_special || id >= std::ssize(known.token_bytes) ? 0 : std::ssize(known.token_bytes[id]);
}

}  // namespace

int64_t scored_bytes(const TokenStream& stream, const Tokenizer& tokenizer) {
  constexpr int64_t kAtOnce = 1 << 16;
  int64_t bytes = 0;
  for (int64_t first = 1; first < stream.size(); first += kAtOnce) {
    std::vector<int32_t> ids(std::min(kAtOnce, stream.size() - first));
    stream.read(first, ids);
    for (const int32_t id : ids) bytes += bytes_of_token(id, tokenizer.vocabulary());
  }
  return bytes;
}

int64_t scored_bytes(const Examples& examples) {
  int64_t bytes = 0;
  for (std::size_t i = 0; i < examples.ids.size(); ++i)
    bytes += examples.scored[i] * bytes_of_token(examples.ids[i], examples.tokenizer.vocabulary());
  return bytes;
}

Tensor losses_of(Executor& executor, const Weights& weights, const Batch& host,
                 const TokenLosses& loss) {
  const Tensor losses = loss(executor, weights, upload_batch(executor, host, weights.config()));
  return executor.dry() ? Tensor() : executor.backend().download(losses);
}

Evaluation evaluate(Executor& executor, const Weights& weights, const TokenStream& stream,
                    int64_t batch, int64_t seq, const distributed::ProcessGroup& group,
                    const std::optional<DocumentMask>& mask, const TokenLosses& loss) {
  const int64_t scored = stream.size() - 1;
  if (scored < 1) reject("evaluation needs at least 2 tokens, found {}", stream.size());
  double total = 0;
  const auto score_own_windows = [&] {
    const Span windows = share_of(ceil_div(scored, seq), group.rank(), group.ranks());
    if (windows.count == 0) return;
    const int64_t first = windows.first * seq;
    const int64_t count = std::min(windows.count * seq, scored - first);
    total = summed_loss(executor, weights, stream.slice(first, count + 1), batch, seq, mask, loss);
  };
  if (executor.dry()) {
    score_own_windows();
    return {};
  }
  group.all_or_throw(score_own_windows);
  return {group.sum(total) / static_cast<double>(scored), scored};
}

Evaluation evaluate(Executor& executor, const Weights& weights, const Examples& examples,
                    int64_t batch, int64_t seq, const distributed::ProcessGroup& group,
                    const TokenLosses& loss) {
  const Packing packing(examples, seq, 0, 0);
  const int64_t rows = std::min(batch, packing.rows());
  if (executor.dry()) {
    std::ignore = losses_of(executor, weights, packed_batch(packing, 0, rows, seq), loss);
    return {};
  }
  double total = 0;
  group.all_or_throw([&] {
    StatusLine status;
    for (int64_t first = group.rank() * rows; first < packing.rows();
         first += group.ranks() * rows) {
      if (first > 0) status.update(fmt::format("evaluating: {} of {} rows", first, packing.rows()));
      // A token with no target has a loss of 0.
      const Tensor losses =
          losses_of(executor, weights, packed_batch(packing, first, rows, seq), loss);
      total = std::accumulate(losses.as<float>(), losses.as<float>() + losses.size(), total);
    }
  });
  const int64_t scored = examples.counts().scored;
  return {group.sum(total) / static_cast<double>(scored), scored};
}

}  // namespace kiln
