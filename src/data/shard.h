#pragma once

#include <vector>

#include "data/options.h"
#include "data/token_store.h"

namespace kiln {

/// What a shard's header says of the tokenizer that made it. llm.c ignores that part of the header.
struct TokenizerMark {
  int64_t vocab = 0;
  uint32_t checksum = 0;  ///< Of the text of each id.
  std::string name{};     ///< As it was given to --tokenizer. It serves only in messages.
};

/// Whether the file is to be read as tokens rather than as text.
[[nodiscard]] bool is_shard(const Path& path);
/// Whether it is one of llm.c's files other than a shard, such as a model.
[[nodiscard]] bool is_other_llmc_file(const MappedFile& file);

/// Reads one of llm.c's shards, or bare ids as nanoGPT writes them. The file stays mapped. If it is
/// overwritten meanwhile, reading from the store rejects it.
[[nodiscard]] std::shared_ptr<const TokenStore> read_shard(const MappedFile& file,
                                                           const TextOptions& options = {});
/// Nothing for a shard that does not say.
[[nodiscard]] std::optional<TokenizerMark> tokenizer_mark_of(const MappedFile& file);

/// Writes llm.c's shards. One shard takes the name `path`; several take STEM_000000.bin and so on.
/// None takes its name until all are whole.
class ShardWriter {
 public:
  /// It also removes the unfinished shards that an earlier, killed writer left under these names.
  ShardWriter(Path path, TokenizerMark mark, int64_t tokens_per_shard);

  void write(std::span<const int32_t> tokens);
  std::vector<Path> commit();

 private:
  [[nodiscard]] Path numbered(std::size_t index) const;
  void start_shard();
  void close_shard();

  Path path_;
  ParentFolders parents_;
  TokenizerMark mark_;
  int64_t tokens_per_shard_;
  int64_t in_shard_ = 0;
  std::vector<std::unique_ptr<FileWriter>> shards_;
};

}  // namespace kiln
