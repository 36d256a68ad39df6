#pragma once

#include <optional>

#include "data/token_stream.h"
#include "llmc/random.h"

namespace kiln::llmc {

/// Where a loader stands, as a state file has it.
struct LoaderPlace {
  int64_t shard = 0;   ///< In the order of shards.
  int64_t sample = 0;  ///< How many have been taken from it.
  bool shuffles = false;
  std::vector<int32_t> shard_order{}, sample_order{};  ///< Only if it shuffles.
  Twister twister{};
};

/// Deals micro-batches in llm.c's order: whole samples of B·T tokens, one shard after another.
/// Each rank has its own order, and its own one of each run of samples.
class SampleLoader {
 public:
  /// Each shard must have more than `sample_tokens` for each rank.
  SampleLoader(std::vector<TokenStream> shards, int64_t sample_tokens, bool shuffle, int rank = 0,
               int ranks = 1);

  /// Fills two int32 tensors of one size with whole samples.
  void next(const Tensor& tokens, const Tensor& targets);
  /// Goes back to before the latest `next`, whether that returned or met a bad id.
  void take_back();
  /// Starts a new epoch.
  void rewind();

  [[nodiscard]] const LoaderPlace& place() const { return place_; }
  /// Rejects a place in other data, under the name `source`.
  void go_to(LoaderPlace place, const std::string& source);

 private:
  [[nodiscard]] const TokenStream& shard() const;
  [[nodiscard]] int64_t samples() const { return (shard().size() - 1) / (sample_tokens_ * ranks_); }
  void enter_shard(int64_t index);
  void read_sample(std::span<int32_t> tokens, std::span<int32_t> targets);

  std::vector<TokenStream> shards_;
  int64_t sample_tokens_;
  int rank_, ranks_;
  LoaderPlace place_;
  // Within a shard only the count changes, and the orders can be long to copy.
  int64_t sample_before_ = 0;
  std::optional<LoaderPlace> place_before_;
};

}  // namespace kiln::llmc
