#pragma once

#include "model/parameter_table.h"
#include "ops/plan.h"

namespace kiln {

/// Which rank updates which parameters (ZeRO-1), and the traffic that follows from that.
///
/// Each region of the flat buffer is a bucket, which is dealt to the ranks in whole granules. A
/// rank's parts, one after another, are its own layout, in which it keeps master weights and
/// moments. For a rank that is alone, the two layouts are the same. One tensor can then serve for
/// both.
class ZeroPartition {
 public:
  /// With `whole_blocks`, all of a block's matrices go to one rank, as Muon needs.
  ZeroPartition(const Compute& compute, const Layout& layout, bool whole_blocks);

  /// This rank's part of a stretch of the flat buffer.
  struct Share {
    int64_t skipped = 0;  ///< Elements of the stretch that come before it.
    Span own;             ///< Where it lies in the own layout. It may be empty.
  };

  [[nodiscard]] bool alone() const { return !ranks_; }
  /// The elements of the own layout.
  [[nodiscard]] int64_t size() const;
  [[nodiscard]] Span own_region(int64_t region) const { return buckets_.at(region).own; }
  [[nodiscard]] const Counts& counts_of(int64_t region) const { return buckets_.at(region).counts; }
  [[nodiscard]] Share share_of(const Parameter& parameter) const;

  // These queue work for the device, and all ranks must call them. On a dry run they do nothing.

  /// Starts adding up the ranks' gradients of a region, beside the ops that follow.
  void start_reducing(Executor& executor, int64_t region, const Tensor& whole,
                      const Tensor& own) const;
  /// Has the main stream wait for all that has been started.
  void finish_reducing(const Executor& executor) const;
  /// Fills the first so many regions of the flat buffer.
  void gather(const Executor& executor, const Tensor& own, const Tensor& whole,
              int64_t regions) const;
  void gather_vectors(const Executor& executor, const Tensor& own, const Tensor& vectors) const;
  /// One parameter, whole and flat, from a tensor in the own layout.
  [[nodiscard]] Tensor gather(const Executor& executor, const Tensor& own,
                              const Parameter& parameter) const;
  /// The ranks' tensors of one size, as the rows of a matrix.
  [[nodiscard]] Tensor stack(const Executor& executor, const Tensor& own) const;
  /// Fills a tensor from parts of any sizes.
  void all_gather(const Executor& executor, const Tensor& own, const Tensor& whole,
                  const Counts& counts) const;

 private:
  struct Bucket {
    Span whole;
    Counts counts;
    Span mine;  ///< This rank's part, in the flat buffer.
    Span own;   ///< This rank's part, in its own layout.
  };

  void gather(const Executor& executor, const Bucket& bucket, const Tensor& own,
              const Tensor& whole) const;

  std::shared_ptr<Communicator> ranks_;
  std::vector<Bucket> buckets_;
  std::unique_ptr<Event> reduced_;
};

/// A stretch of a flat tensor. It is empty if the tensor or the stretch is.
[[nodiscard]] inline Tensor part_of(const Tensor& flat, Span span) {
  return flat && span.count > 0 ? flat.slice(span.first, span.count) : Tensor();
}

}  // namespace kiln
