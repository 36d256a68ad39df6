#include "optim/zero_partition.h"

#include <algorithm>
#include <numeric>

#include "ops/adamw.h"

namespace kiln {
namespace {

Span overlap(Span a, Span b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(std::min(a.end(), b.end()) - first, 0)};
}

}  // namespace

ZeroPartition::ZeroPartition(const Compute& compute, const Layout& layout, bool whole_blocks)
    : ranks_(compute.ranks() > 1 ? compute.communicator : nullptr),
      reduced_(compute.backend->make_event()) {
  const int ranks = compute.ranks();
  int64_t own_size = 0;
  int64_t blocks_dealt = 0;
  for (const Span whole : layout.regions) {
    Counts counts(ranks);
    if (whole_blocks && std::ssize(buckets_) >= Layout::kFirstBlock && whole.count > 0) {
      counts[blocks_dealt++ % ranks] = whole.count;
    } else {
      for (int rank = 0; rank < ranks; ++rank)
        counts[rank] =
            kParameterGranule * kiln::share_of(whole.count / kParameterGranule, rank, ranks).count;
    }
    const Span mine{std::accumulate(counts.begin(), counts.begin() + compute.rank(), whole.first),
                    counts[compute.rank()]};
    buckets_.push_back({whole, counts, mine, {own_size, mine.count}});
    own_size += mine.count;
  }
}

// A tensor cannot be empty, so a rank with no part still has one granule.
int64_t ZeroPartition::size() const {
  return std::max(buckets_.back().own.end(), kParameterGranule);
}

ZeroPartition::Share ZeroPartition::share_of(const Parameter& parameter) const {
  const Bucket& bucket = buckets_.at(Layout::region_of(parameter));
  const Span mine = overlap(bucket.mine, parameter.span());
  return {mine.first - parameter.offset,
          {bucket.own.first + mine.first - bucket.mine.first, mine.count}};
}

void ZeroPartition::start_reducing(Executor& executor, int64_t region, const Tensor& whole,
                                   const Tensor& own) const {
  const Bucket& bucket = buckets_.at(region);
  if (alone() || executor.dry() || bucket.whole.count == 0) return;
  executor.wait_event(Stream::kExchange);
  ranks_->reduce_scatter(part_of(whole, bucket.whole), part_of(own, bucket.own), bucket.counts,
                         Stream::kExchange);
}

void ZeroPartition::finish_reducing(const Executor& executor) const {
  if (alone() || executor.dry()) return;
  reduced_->record(Stream::kExchange);
  reduced_->wait_event(Stream::kMain);
}

void ZeroPartition::all_gather(const Executor& executor, const Tensor& own, const Tensor& whole,
                               const Counts& counts) const {
  if (!alone() && !executor.dry() && whole) ranks_->all_gather(own, whole, counts, Stream::kMain);
}

void ZeroPartition::gather(const Executor& executor, const Bucket& bucket, const Tensor& own,
                           const Tensor& whole) const {
  const Tensor mine = part_of(own, bucket.own);
  if (alone() && mine.data() != whole.data()) executor.copy(mine, whole);
  all_gather(executor, mine, whole, bucket.counts);
}

void ZeroPartition::gather(const Executor& executor, const Tensor& own, const Tensor& whole,
                           int64_t regions) const {
  for (const Bucket& bucket : std::span(buckets_).first(regions))
    gather(executor, bucket, own, part_of(whole, bucket.whole));
}

void ZeroPartition::gather_vectors(const Executor& executor, const Tensor& own,
                                   const Tensor& vectors) const {
  gather(executor, buckets_[Layout::kVectors], own, vectors);
}

Tensor ZeroPartition::gather(const Executor& executor, const Tensor& own,
                             const Parameter& parameter) const {
  Tensor mine = part_of(own, share_of(parameter).own);
  if (alone()) return mine;
  const Bucket& bucket = buckets_.at(Layout::region_of(parameter));
  Counts counts;
  Span of_rank{bucket.whole.first, 0};
  for (const int64_t count : bucket.counts) {
    of_rank = {of_rank.end(), count};
    counts.push_back(overlap(of_rank, parameter.span()).count);
  }
  Tensor whole = executor.allocate({parameter.shape.size()}, own.dtype());
  all_gather(executor, mine, whole, counts);
  return whole;
}

Tensor ZeroPartition::stack(const Executor& executor, const Tensor& own) const {
  if (alone()) return own;
  Tensor all = executor.allocate({ranks_->ranks(), own.size()}, own.dtype());
  all_gather(executor, own, all.flat(), Counts(ranks_->ranks(), own.size()));
  return all;
}

}  // namespace kiln
