#pragma once

#include "io/token_stream.h"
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
class SampleLoader {
 public:
  /// Each shard must have more than `sample_tokens`.
  SampleLoader(std::vector<TokenStream> shards, int64_t sample_tokens, bool shuffle);

  /// Fills int32 `rows` with whole samples: all their tokens, then all their targets. If one has a
  /// bad id, the loader stays where it was.
  void next(const Tensor& rows);
  /// Starts a new epoch.
  void rewind();

  [[nodiscard]] const LoaderPlace& place() const { return place_; }
  /// Rejects a place in other data, under the name `source`.
  void go_to(LoaderPlace place, const std::string& source);

 private:
  [[nodiscard]] const TokenStream& shard() const;
  [[nodiscard]] int64_t samples() const { return (shard().size() - 1) / sample_tokens_; }
  void enter_shard(int64_t index);
  void read_sample(std::span<int32_t> tokens, std::span<int32_t> targets);

  std::vector<TokenStream> shards_;
  int64_t sample_tokens_;
  LoaderPlace place_;
};

}  // namespace kiln::llmc
