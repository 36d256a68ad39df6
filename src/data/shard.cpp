#include "data/shard.h"

#include <algorithm>

#include "core/check.h"
#include "data/input.h"

namespace kiln {
namespace {

struct Kind {
  int32_t magic, version;
  int64_t width;
};
constexpr Kind kNarrow{20240520, 1, 2};
constexpr Kind kWide{20240801, 7, 4};

/// Two letters make a valid id, so a saved error page would pass for tokens. In real tokens,
/// control characters turn up within a few bytes.
bool reads_as_text(std::string_view opening) {
  return std::none_of(opening.begin(), opening.end(),
                      [](unsigned char c) { return c < ' ' && isspace(c) == 0; });
}

/// gzip's magic is also the id 35615, so only a file that does unpack counts as packed.
bool is_packed(const MappedFile& file) {
  constexpr int64_t kEnoughBytes = 1 << 20;
  if (!looks_packed(file.text())) return false;
  try {
    const std::unique_ptr<Input> input = open_input(file.name(), false);
    while (input->stored_bytes_read() < kEnoughBytes && !input->next().empty()) continue;
    return true;
  } catch (const InputError&) {
    return false;
  }
}

StoredTokens read_headerless(const MappedFile& file) {
  const int32_t magic = magic_of(file);
  const bool other_llmc_file = magic > 20240000 && magic < 20260000;  // Its magics are dates.
  if (other_llmc_file || file.size() % 2 != 0 || reads_as_text(file.text().substr(0, 4096)) ||
      is_packed(file) || file.text().starts_with("PK\x03\x04")) {
    reject("{} is not a token shard (magic {} or {}) nor bare uint16 ids: {}", file.name(),
           kNarrow.magic, kWide.magic,
           other_llmc_file ? fmt::format("it has the magic {}", magic) : file.opening());
  }
  return {file.view(0, {file.size()}, DType::kU8), 2};
}

}  // namespace

bool is_shard(const Path& path) {
  if (path == kStdin || !std::filesystem::is_regular_file(path)) return false;
  if (path.extension() == ".bin") return true;
  const int32_t magic = magic_of(MappedFile(path));
  return magic == kNarrow.magic || magic == kWide.magic;
}

StoredTokens read_shard(const MappedFile& file) {
  const Kind& kind = magic_of(file) == kWide.magic ? kWide : kNarrow;
  if (magic_of(file) != kind.magic) return read_headerless(file);
  const LlmcHeader header = LlmcHeader::read(file, kind.magic, "a token shard");
  if (header.version() != kind.version) {
    reject("{} is a shard of version {}; expected {}", file.name(), header.version(), kind.version);
  }
  const int64_t count = header.words[2];
  const int64_t expected = LlmcHeader::kBytes + kind.width * count;
  if (count < 1 || file.size() != expected) {
    reject("{}: its header counts {} tokens, so expected {} bytes and at least one token; found {}",
           file.name(), count, expected, file.size());
  }
  return {file.view(LlmcHeader::kBytes, {count, kind.width}, DType::kU8), kind.width};
}

ShardWriter::ShardWriter(Path path, int64_t vocab, int64_t tokens_per_shard)
    : path_(std::move(path)), wide_(vocab > 1 << 16), tokens_per_shard_(tokens_per_shard) {
  reject_if_taken(path_);
  if (path_.has_parent_path()) make_folder(path_.parent_path());
  start_shard();
}

Path ShardWriter::numbered(std::size_t index) const {
  return path_.parent_path() /
         fmt::format("{}_{:06}{}", path_.stem().string(), index, path_.extension().string());
}

void ShardWriter::start_shard() {
  reject_if_taken(numbered(shards_.size()));
  shards_.push_back(
      std::make_unique<FileWriter>(shards_.empty() ? path_ : numbered(shards_.size())));
  shards_.back()->write(LlmcHeader().bytes());
  in_shard_ = 0;
}

void ShardWriter::close_shard() {
  const Kind& kind = wide_ ? kWide : kNarrow;
  shards_.back()->rewind();
  shards_.back()->write(
      LlmcHeader{{kind.magic, kind.version, static_cast<int32_t>(in_shard_)}}.bytes());
  shards_.back()->close();
}

void ShardWriter::write(std::span<const int32_t> tokens) {
  while (!tokens.empty()) {
    if (in_shard_ == tokens_per_shard_) {
      close_shard();
      start_shard();
    }
    const std::span<const int32_t> part =
        tokens.first(std::min(std::ssize(tokens), tokens_per_shard_ - in_shard_));
    if (wide_) {
      shards_.back()->write(bytes_of(part));
    } else {
      const std::vector<uint16_t> narrow(part.begin(), part.end());
      shards_.back()->write(bytes_of(std::span(narrow)));
    }
    in_shard_ += std::ssize(part);
    tokens = tokens.subspan(part.size());
  }
}

std::vector<Path> ShardWriter::commit() {
  close_shard();
  std::vector<Path> paths;
  for (const std::unique_ptr<FileWriter>& shard : shards_) {
    paths.push_back(shards_.size() == 1 ? path_ : numbered(paths.size()));
    shard->commit_as(paths.back());
  }
  return paths;
}

}  // namespace kiln
