#include "infer/prefix_cache.h"
#include <algorithm>

namespace kiln {

PrefixCache::PrefixCache(PagePool& pool, StepRunner& runner, const StepSizes& sizes)
    : pool_(pool), runner_(runner) {
  for (int64_t i = 1; i <= sizes.snapshots; ++i)
    snapshots_.push_back({static_cast<int32_t>(sizes.sequences + i)});
}

bool PrefixCache::touch(int64_t prefix) {
  const auto found = std::ranges::find(snapshots_, prefix, &Snapshot::prefix);
  if (found == snapshots_.end()) return false;
  std::rotate(found, found + 1, snapshots_.end());
  return true;
}

void PrefixCache::recall(Sequence& sequence) {
  if (sequence.request().scores_prompt) return;
  // The last token is always read, for its logits.
  int64_t pages =
      pool_.recall(sequence.first_tokens(sequence.length() - 1), sequence.pages, sequence.owner)
          .pages;
  sequence.known_tokens = pages * kPageTokens;
  if (!snapshots_.empty()) {
    while (pages > 0 && !touch(pool_.prefix_of(sequence.pages, pages).id)) --pages;
    if (pages > 0) sequence.snapshot = snapshots_.back().slot;
  }
  // `prefill` is the faster way to read a prompt, but cannot go on from a cached part.
  if (2 * pages * kPageTokens < std::min(sequence.length(), runner_.prefill_limit())) pages = 0;
  pool_.release(sequence.pages, pages);
  sequence.remembered = pool_.prefix_of(sequence.pages, pages);
  sequence.cached = pages * kPageTokens;
}

void PrefixCache::restore_states(Sequence& sequence) const {
  if (sequence.snapshot) runner_.copy_states(*sequence.snapshot, sequence.slot);
  sequence.snapshot.reset();
}

std::vector<int64_t> PrefixCache::stops_of(const Sequence& sequence) const {
  // A template may open the answer with a few tokens that it leaves out of the next turn's prompt.
  constexpr int64_t kOpeningTokens = 8;
  if (snapshots_.empty() || sequence.start > 0) return {};
  const int64_t last =
      (std::ssize(sequence.request().prompt) - kOpeningTokens) / kPageTokens * kPageTokens;
  return {std::min(sequence.known_tokens, last), last};
}

int64_t PrefixCache::next_stop(const Sequence& sequence) const {
  for (const int64_t stop : stops_of(sequence)) {
    if (stop > sequence.cached) return stop;
  }
  return sequence.length();
}

void PrefixCache::remember(Sequence& sequence) {
  pool_.remember(sequence.first_tokens(sequence.cached), sequence.pages, sequence.remembered,
                 sequence.owner);
  const int64_t prefix = sequence.remembered.id;
  if (sequence.cached == 0 || std::ranges::count(stops_of(sequence), sequence.cached) == 0 ||
      touch(prefix))
    return;
  snapshots_.front().prefix = prefix;
  runner_.copy_states(sequence.slot, snapshots_.front().slot);
  touch(prefix);
}

}  // namespace kiln
