#pragma once

#include <future>
#include <optional>

#include "data/token_stream.h"

namespace kiln {

/// A stream, and its share of the rows. Only the ratios between the weights matter.
struct WeightedStream {
  TokenStream tokens;
  double weight = 1;
};

/// Cuts streams into windows of `seq` tokens and deals them out as rows. Each stream goes through
/// its windows in a new order for each of its epochs. A step's rows depend only on the seed, the
/// step and `rows_per_step`, so they are the same for any number of ranks.
class Loader {
 public:
  /// The streams take turns in a fixed pattern, which keeps each within a few rows of its share.
  /// With `own`, only those rows of each step are read, as one of several ranks needs.
  Loader(const std::vector<WeightedStream>& streams, int64_t rows_per_step, int64_t seq,
         uint64_t seed, std::optional<Span> own = {});
  Loader(TokenStream stream, int64_t rows_per_step, int64_t seq, uint64_t seed,
         std::optional<Span> own = {})
      : Loader(std::vector<WeightedStream>{{std::move(stream)}}, rows_per_step, seq, seed, own) {}
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  /// A host tensor (2, rows, seq): the tokens, then their targets. It stays valid until the next
  /// call. Meanwhile, another thread reads the step after it.
  [[nodiscard]] Tensor rows(int64_t step);

 private:
  struct Source {
    TokenStream tokens;
    int64_t windows;
    int64_t weight;  ///< A whole number, so that all machines deal alike.
  };

  /// The source of the run's `row`-th row, and how many rows that source has given before it.
  [[nodiscard]] std::pair<std::size_t, int64_t> turn_of(int64_t row) const;
  void read(int64_t step, const Tensor& into) const;

  std::vector<Source> sources_;
  int64_t total_weight_ = 0;
  int64_t seq_;
  uint64_t seed_;
  Span own_;
  Tensor current_, next_;
  int64_t next_step_ = -1;
  std::future<void> reading_;  ///< Last, so that its thread ends before the rest is destroyed.
};

}  // namespace kiln
