#pragma once

#include "model/weights.h"
#include "ops/plan.h"

namespace kiln {

/// Which rank updates which parameters (ZeRO-1), and the traffic that follows from that.
///
/// The flat buffer is cut into buckets: the embeddings, the vectors, and each block's matrices.
/// Each bucket is dealt to the ranks in whole granules. A rank's parts, one after another, are its
/// own layout, in which it keeps master weights and moments. For a rank that is alone, the two
/// layouts are the same, and one tensor serves for both.
class ZeroPartition {
 public:
  /// With `whole_blocks`, all of a block's matrices go to one rank, as Muon needs.
  ZeroPartition(const Compute& compute, const Weights& layout, bool whole_blocks);

  [[nodiscard]] bool alone() const { return !ranks_; }
  /// The elements of the own layout, and where the blocks' matrices lie in it.
  [[nodiscard]] int64_t size() const { return std::max(matrices_.end(), kParameterGranule); }
  [[nodiscard]] Span matrices() const { return matrices_; }

  // These queue work for the device. On a dry run they do nothing.

  /// Starts adding up the ranks' gradients of a block's matrices, beside the ops that follow.
  void reduce_block(Executor& executor, int64_t layer, const Tensor& whole,
                    const Tensor& own) const;
  /// Adds up the other buckets, and has the main lane wait for all.
  void reduce_rest(Executor& executor, const Tensor& whole, const Tensor& own) const;
  void gather(const Executor& executor, const Tensor& own, const Tensor& whole) const;
  void gather_vectors(const Executor& executor, const Tensor& own, const Tensor& vectors) const;
  /// The ranks' tensors of one size, as the rows of a matrix.
  [[nodiscard]] Tensor stack(const Executor& executor, const Tensor& own) const;
  /// Fills a tensor from parts of any sizes.
  void join(const Executor& executor, const Tensor& own, const Tensor& whole,
            const Counts& counts) const;

  // These move a tensor between the host and the own layout, or the start of it.

  /// `host` has an element for each `stride` of the flat buffer.
  void upload(Backend& backend, const Tensor& host, const Tensor& own, int64_t stride = 1) const;
  /// All ranks take part, and only the first gets the result. Unless `with_matrices`, those are 0.
  [[nodiscard]] Tensor download(const Executor& executor, const Tensor& own,
                                bool with_matrices) const;

 private:
  struct Bucket {
    Span whole;
    Counts counts;
    Span mine;  ///< This rank's part, in the flat buffer.
    int64_t own_first;

    [[nodiscard]] Tensor in_whole(const Tensor& flat) const {
      return flat.slice(whole.first, whole.count);
    }
    [[nodiscard]] Tensor in_own(const Tensor& own) const {
      return mine.count > 0 ? own.slice(own_first, mine.count) : Tensor();
    }
  };
  static constexpr std::size_t kVectors = 1;
  static constexpr std::size_t kFirstBlock = 2;

  void reduce(Executor& executor, const Bucket& bucket, const Tensor& whole,
              const Tensor& own) const;

  std::shared_ptr<Communicator> ranks_;
  std::vector<Bucket> buckets_;
  Span matrices_;
  std::unique_ptr<Event> reduced_;
};

}  // namespace kiln
