#include "optim/zero_partition.h"

#include <numeric>

#include "core/host_tensor.h"

namespace kiln {

ZeroPartition::ZeroPartition(const Compute& compute, const Weights& layout, bool whole_blocks)
    : ranks_(compute.ranks() > 1 ? compute.communicator : nullptr),
      reduced_(compute.backend->make_event()) {
  const int ranks = compute.ranks();
  int64_t own_size = 0;
  const auto add = [&](Span whole, std::optional<int64_t> owner = {}) {
    Counts counts(ranks);
    for (int rank = 0; rank < ranks && !owner; ++rank)
      counts[rank] =
          kParameterGranule * share_of(whole.count / kParameterGranule, rank, ranks).count;
    if (owner) counts[*owner] = whole.count;
    const Span mine{std::accumulate(counts.begin(), counts.begin() + compute.rank(), whole.first),
                    counts[compute.rank()]};
    buckets_.push_back({whole, counts, mine, own_size});
    own_size += mine.count;
  };
  add({0, layout.vectors.first});
  add(layout.vectors);
  matrices_.first = own_size;
  const int64_t block = layout.matrices.count / layout.config.layers;
  for (int64_t layer = 0; layer < layout.config.layers; ++layer) {
    add({layout.matrices.first + layer * block, block},
        whole_blocks ? std::optional(layer % ranks) : std::nullopt);
  }
  matrices_.count = own_size - matrices_.first;
}

void ZeroPartition::reduce(Executor& executor, const Bucket& bucket, const Tensor& whole,
                           const Tensor& own) const {
  executor.wait_event(Stream::kExchange);
  ranks_->reduce_scatter(bucket.in_whole(whole), bucket.in_own(own), bucket.counts,
                         Stream::kExchange);
}

void ZeroPartition::reduce_block(Executor& executor, int64_t layer, const Tensor& whole,
                                 const Tensor& own) const {
  if (alone() || executor.options().dry) return;
  reduce(executor, buckets_.at(kFirstBlock + layer), whole, own);
}

void ZeroPartition::reduce_rest(Executor& executor, const Tensor& whole, const Tensor& own) const {
  if (alone() || executor.options().dry) return;
  for (std::size_t i = 0; i < kFirstBlock; ++i) reduce(executor, buckets_[i], whole, own);
  reduced_->record(Stream::kExchange);
  reduced_->wait_event(Stream::kMain);
}

void ZeroPartition::join(const Executor& executor, const Tensor& own, const Tensor& whole,
                         const Counts& counts) const {
  if (!alone() && !executor.options().dry) ranks_->all_gather(own, whole, counts, Stream::kMain);
}

void ZeroPartition::gather(const Executor& executor, const Tensor& own, const Tensor& whole) const {
  for (const Bucket& bucket : buckets_)
    join(executor, bucket.in_own(own), bucket.in_whole(whole), bucket.counts);
}

void ZeroPartition::gather_vectors(const Executor& executor, const Tensor& own,
                                   const Tensor& vectors) const {
  join(executor, buckets_[kVectors].in_own(own), vectors, buckets_[kVectors].counts);
}

Tensor ZeroPartition::stack(const Executor& executor, const Tensor& own) const {
  if (alone()) return own;
  Tensor all = executor.allocate({ranks_->ranks(), own.size()}, own.dtype());
  join(executor, own, all.flat(), Counts(ranks_->ranks(), own.size()));
  return all;
}

void ZeroPartition::upload(Backend& backend, const Tensor& host, const Tensor& own,
                           int64_t stride) const {
  for (const Bucket& bucket : buckets_) {
    const int64_t count = bucket.mine.count / stride;
    if (count == 0 || bucket.own_first / stride + count > own.size()) continue;
    backend.upload(host.slice(bucket.mine.first / stride, count),
                   own.slice(bucket.own_first / stride, count));
  }
}

Tensor ZeroPartition::download(const Executor& executor, const Tensor& own,
                               bool with_matrices) const {
  const bool receives = !executor.options().dry && (alone() || ranks_->rank() == 0);
  Tensor host = receives ? host_tensor({buckets_.back().whole.end()}, own.dtype()) : Tensor();
  for (std::size_t i = 0; i < (with_matrices ? buckets_.size() : kFirstBlock); ++i) {
    const Bucket& bucket = buckets_[i];
    const Tensor whole =
        alone() ? bucket.in_own(own) : executor.allocate({bucket.whole.count}, own.dtype());
    join(executor, bucket.in_own(own), whole, bucket.counts);
    if (receives) executor.backend().copy(whole, bucket.in_whole(host));
  }
  if (!executor.options().dry) executor.backend().synchronize();
  return host;
}

}  // namespace kiln
