#pragma once

#include <span>
#include <vector>

#include "system/file.h"

namespace kiln {

/// Ids as they are stored.
struct StoredTokens {
  Tensor bytes;
  int64_t width = 1;  ///< Of an id: 1, 2 or 4 bytes.

  [[nodiscard]] int64_t size() const { return bytes.bytes() / width; }
};

/// Whether the file is to be read as tokens rather than as text.
[[nodiscard]] bool is_shard(const Path& path);
/// Maps one of llm.c's shards, of uint16 or uint32, or nanoGPT's bare uint16.
[[nodiscard]] StoredTokens read_shard(const MappedFile& file);

/// Writes llm.c's shards. One shard takes the name `path`; several take STEM_000000.bin and so on.
/// None takes its name until all are whole.
class ShardWriter {
 public:
  ShardWriter(Path path, int64_t vocab, int64_t tokens_per_shard);

  void write(std::span<const int32_t> tokens);
  std::vector<Path> commit();

 private:
  [[nodiscard]] Path numbered(std::size_t index) const;
  void start_shard();
  void close_shard();

  Path path_;
  bool wide_;
  int64_t tokens_per_shard_;
  int64_t in_shard_ = 0;
  std::vector<std::unique_ptr<FileWriter>> shards_;
};

}  // namespace kiln
