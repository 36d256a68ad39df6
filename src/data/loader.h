#pragma once

#include <future>
#include <optional>

#include "data/token_stream.h"

namespace kiln {

/// Cuts a stream into windows of `seq` tokens and deals them out, in a new order for each epoch.
/// A step's rows depend only on the seed, the step and `rows_per_step`.
class Loader {
 public:
  /// With `own`, only those of each step's rows are read.
  Loader(TokenStream stream, int64_t rows_per_step, int64_t seq, uint64_t seed,
         std::optional<Span> own = {});
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  /// A host tensor (2, rows, seq): the tokens, then their targets. It stays valid until the next
  /// call. Meanwhile, another thread reads the step after it.
  [[nodiscard]] Tensor rows(int64_t step);

 private:
  void read(int64_t step, const Tensor& into) const;

  TokenStream stream_;
  int64_t seq_;
  int64_t windows_;
  uint64_t seed_;
  Span own_;
  Tensor current_, next_;
  int64_t next_step_ = -1;
  std::future<void> reading_;  ///< Last, so that its thread ends before the rest is destroyed.
};

}  // namespace kiln
