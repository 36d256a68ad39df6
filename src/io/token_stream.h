#pragma once

#include <span>
#include <vector>

#include "io/tokenizer.h"

namespace kiln {

/// Whether the file is to be read as a token shard rather than as text.
[[nodiscard]] bool is_shard(const MappedFile& file);

/// The tokens of several files, end to end. Shards and clean text stay mapped, not loaded.
class TokenStream {
 public:
  TokenStream() = default;
  /// Each text file is a document, with end-of-text before it. Ids must be below `vocab`.
  TokenStream(const std::vector<Path>& files, const Tokenizer& tokenizer, int64_t vocab);
  /// Tokens that are in memory, as int32.
  TokenStream(const Tensor& tokens, int64_t vocab);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] TokenStream slice(int64_t first, int64_t count) const;
  /// Rejects an id outside the vocabulary, with its file and place.
  void read(int64_t first, std::span<int32_t> out) const;

 private:
  struct Segment {
    int64_t start;  ///< In the whole stream.
    Tensor bytes;
    int64_t width;  ///< Bytes for each token.
    std::string source;

    [[nodiscard]] int64_t size() const { return bytes.bytes() / width; }
  };

  void append(const Tensor& bytes, int64_t width, std::string source);
  void append_shard(const MappedFile& file);
  void append_text(const MappedFile& file, const Tokenizer& tokenizer);

  std::vector<Segment> segments_;
  int64_t first_ = 0;
  int64_t size_ = 0;
  int64_t vocab_ = 0;
};

}  // namespace kiln
