#include "model/prefix_sharing.h"
#include "core/host_tensor.h"
#include "model/batch.h"
#include "ops/cross_entropy.h"
#include "ops/row_copies.h"

namespace kiln {
namespace {

enum class Plane : uint8_t {
  kTokens,
  kPositions,
  kTargets,
  kFirsts,
  kNexts,
  kSources,
  kFirstSources
};

Tensor plane_of(const Tensor& planes, Plane which) {
  return planes.slice(static_cast<int64_t>(which), 1).reshape({planes.shape()[1], planes.cols()});
}

Tensor gathered_rows(Executor& executor, const Tensor& x, const Tensor& sources) {
  Tensor y = executor.allocate({sources.rows(), sources.cols(), x.cols()}, x.dtype());
  executor.run(GatherRows{x, sources, y});
  return y;
}

/// Returns the first place of each place's token, or kIdleRow if no target depends on it.
std::vector<int32_t> link_copies(const Batch& batch, std::span<int32_t> nexts) {
  const auto* tokens = batch.tokens.as<int32_t>();
  const auto* targets = batch.targets.as<int32_t>();
  const auto* positions = batch.positions.as<int32_t>();
  const auto size = static_cast<int32_t>(batch.tokens.size());
  std::vector<int32_t> originals(size, kIdleRow);
  Span before{0, 0};
  for (int32_t start = 0, end = 0; start < size; start = end) {
    int32_t length = 0;
    do {
      if (targets[end++] != kNoTarget) length = end - start;
    } while (end < size && batch.sequence_starts.as<int32_t>()[end] != end % batch.tokens.cols());
    if (length == 0) continue;
    int32_t at = start;
    for (int64_t other = before.first;
         other < before.end() && targets[at] == kNoTarget && tokens[at] == tokens[other] &&
         positions[at] == positions[other];
         ++other, ++at) {
      originals[at] = originals[other];
      nexts[other] = at;
    }
    for (; at < start + length; ++at) originals[at] = at;
    before = {start, length};
  }
  return originals;
}

}  // namespace

Tensor PrefixSharing::spread(Executor& executor, const Tensor& x) const {
  return *this ? gathered_rows(executor, x, sources) : x;
}

Tensor PrefixSharing::spread_backward(Executor& executor, const Tensor& dy) const {
  if (!*this) return dy;
  Tensor dx = executor.allocate({1, firsts.size(), dy.cols()}, dy.dtype());
  executor.run(SumCopies{dy, firsts, nexts, dx});
  return dx;
}

Tensor PrefixSharing::collect(Executor& executor, const Tensor& x) const {
  return *this ? gathered_rows(executor, x, firsts.reshape({1, firsts.size()})) : x;
}

Tensor PrefixSharing::collect_backward(Executor& executor, const Tensor& dy) const {
  return *this ? gathered_rows(executor, dy, first_sources) : dy;
}

SharingSizes find_shared_prefixes(const Batch& batch, const Tensor& planes) {
  static_assert(kIdleRow == kNoTarget);
  using enum Plane;
  const auto plane = [&](Plane which) { return elements<int32_t>(plane_of(planes, which)); };
  std::ranges::fill(elements<int32_t>(planes), kIdleRow);
  for (const Plane which : {kTokens, kPositions}) std::ranges::fill(plane(which), 0);
  const std::vector<int32_t> originals = link_copies(batch, plane(kNexts));
  const std::span<int32_t> firsts = plane(kFirsts);
  const std::span<int32_t> first_sources = plane(kFirstSources);
  const int64_t size = batch.tokens.size();
  int32_t count = 0;
  const auto number = [&](bool scored) {
    for (int32_t at = 0; at < size; ++at) {
      if (originals[at] != at || (batch.targets.as<int32_t>()[at] != kNoTarget) != scored) continue;
      firsts[count] = at;
      first_sources[at] = count++;
    }
    return count;
  };
  const int64_t scored = number(true);
  number(false);
  for (const auto& [from, which] : {std::pair{batch.tokens, kTokens},
                                    {batch.positions, kPositions},
                                    {batch.targets, kTargets}}) {
    std::ranges::transform(firsts.first(count), plane(which).begin(),
                           [values = from.as<int32_t>()](int32_t at) { return values[at]; });
  }
  std::ranges::transform(originals, plane(kSources).begin(),
                         [&](int32_t at) { return at == kIdleRow ? kIdleRow : first_sources[at]; });

  const int64_t granule = round_up(ceil_div(size, 16), 16);
  const int64_t tokens = round_up(std::max(count, 1), granule);
  // Spreading and collecting cost a small model about a tenth of a pass.
  if (8 * tokens > 7 * size) return {};
  return {tokens, std::min(round_up(std::max<int64_t>(scored, 1), granule), tokens)};
}

Batch with_shared_prefixes(Batch batch, const Tensor& planes, SharingSizes sizes) {
  using enum Plane;
  if (sizes.tokens == 0) return batch;
  const auto first = [&](Plane which, int64_t count) {
    return plane_of(planes, which).flat().slice(0, count);
  };
  batch.tokens = first(kTokens, sizes.tokens).reshape({1, sizes.tokens});
  batch.positions = first(kPositions, sizes.tokens).reshape({1, sizes.tokens});
  batch.sharing = {first(kFirsts, sizes.tokens), plane_of(planes, kNexts),
                   plane_of(planes, kSources), plane_of(planes, kFirstSources),
                   first(kTargets, sizes.targets)};
  return batch;
}

}  // namespace kiln
