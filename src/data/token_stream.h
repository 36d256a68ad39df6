#pragma once

#include <span>
#include <vector>

#include "data/shard.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// The tokens of several files, end to end. Shards stay mapped, and text is encoded into memory or
/// into a cache on disk. Copies and slices share the tokens.
class TokenStream {
 public:
  TokenStream() = default;
  /// Ids must be below `vocab`.
  TokenStream(const std::vector<Path>& files, const Tokenizer& tokenizer, int64_t vocab,
              const TextOptions& options = {});
  /// One shard, of which nothing is read yet.
  TokenStream(const MappedFile& shard, int64_t vocab);
  /// Tokens that are in memory, as int32.
  TokenStream(const Tensor& tokens, int64_t vocab);

  /// The streams end to end. They must have the same vocabulary.
  [[nodiscard]] static TokenStream join(const std::vector<TokenStream>& streams);

  [[nodiscard]] int64_t size() const { return size_; }
  /// How many tokens come from each file, in order. An empty file counts too, with 0.
  [[nodiscard]] std::vector<int64_t> file_sizes() const;
  [[nodiscard]] TokenStream slice(int64_t first, int64_t count) const;
  /// Rejects an id outside the vocabulary, with its file and place.
  void read(int64_t first, std::span<int32_t> out) const;
  /// Reads the first `count` ids, or all if there are fewer, only to reject a bad one.
  void check_opening(int64_t count) const;
  /// A checksum of the ids, however they are stored. In a stream too long to check at once, it
  /// takes evenly spaced stretches.
  [[nodiscard]] uint32_t fingerprint() const;

  /// So many ids are checked at the start, so that wrong data fails before any work is done.
  static constexpr int64_t kCheckedAtOnce = 1 << 26;

 private:
  /// The tokens of one file, or a stretch of them.
  struct Segment {
    std::shared_ptr<const TokenStore> store;
    int64_t start_in_store;
    int64_t size;
    std::string source;
    int64_t start_in_source = 0;
    int64_t start = 0;  ///< In this stream.
  };

  void append(Segment segment);
  [[nodiscard]] const Segment& segment_at(int64_t place) const;
  void read_unchecked(int64_t first, std::span<int32_t> out) const;

  std::vector<Segment> segments_;
  int64_t size_ = 0;
  int64_t vocab_ = 0;
};

}  // namespace kiln
