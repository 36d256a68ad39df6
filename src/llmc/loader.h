#pragma once

#include <optional>

#include "data/token_stream.h"
#include "llmc/random.h"

namespace kiln::llmc {

/// A loader's position in the data, as llm.c's state files store it.
struct LoaderPlace {
  int64_t shard = 0;   ///< An index into `shard_order`, or into the shards if it does not shuffle.
  int64_t sample = 0;  ///< The number of samples that have been taken from that shard.
  bool shuffles = false;
  std::vector<int32_t> shard_order{}, sample_order{};  ///< Both are empty unless it shuffles.
  Twister twister{};
};

/// Reads micro-batches in llm.c's order: whole samples of B·T tokens, one shard after another. With
/// N ranks, rank r owns samples r, r + N, r + 2N and so on of each shard, and shuffles them with a
/// seed of its own.
class SampleLoader {
 public:
  /// Each shard must have more than `sample_tokens` × `ranks` tokens.
  SampleLoader(std::vector<TokenStream> shards, int64_t sample_tokens, bool shuffle, int rank = 0,
               int ranks = 1);

  /// Fills two int32 tensors of one size with whole samples.
  void next(const Tensor& tokens, const Tensor& targets);
  /// Undoes the latest `next`, whether that returned or threw because of a bad id.
  void take_back();
  /// Starts a new epoch.
  void rewind();

  [[nodiscard]] const LoaderPlace& place() const { return place_; }
  /// Moves to a stored position. If it does not fit this data, the error names the file `source`.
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
  // What `take_back` restores. The orders can be long, so the whole position is copied only when a
  // read crosses into another shard.
  int64_t sample_before_ = 0;
  std::optional<LoaderPlace> place_before_;
};

}  // namespace kiln::llmc
