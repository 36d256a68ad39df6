#include "data/shard.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "data/file_kind.h"

namespace kiln {
namespace {

struct Kind {
  int32_t magic, version;
  int64_t width;
};
constexpr Kind kNarrow{20240520, 1, 2};
constexpr Kind kWide{20240801, 7, 4};

/// The tokenizer's mark, as it lies in the second half of the header.
struct StoredMark {
  static constexpr int64_t kOffset = 512;
  static constexpr std::array kMagic{'k', 'i', 'l', 'n'};
  static constexpr int32_t kVersion = 1;

  std::array<char, 4> magic = kMagic;
  int32_t version = kVersion;
  int32_t vocab = 0;
  uint32_t checksum = 0;
  std::array<char, 256> name{};  ///< Padded with zeros.
};

/// Ids in a mapped file. If another program overwrote the file, a read would get the new ids or end
/// in SIGBUS, so each read first checks for that. Deleting or replacing the file does no harm.
class MappedShard final : public TensorStore {
 public:
  MappedShard(const MappedFile& file, int64_t offset, int64_t id_bytes)
      : TensorStore(file.view(offset, {file.size() - offset}, DType::kU8), id_bytes),
        file_(file),
        path_(file.name()),
        opened_(status_of(path_).value_or(FileStatus())),
        checksum_(checksum_of_ends()) {}

  void read(int64_t first, std::span<int32_t> out) const override {
    const std::optional<FileStatus> now = status_of(path_);
    // A new time alone proves nothing: people touch files to keep them from being purged.
    if (now && now->id == opened_.id &&
        (now->size < file_.size() ||
         (now->modified != opened_.modified && checksum_of_ends() != checksum_)))
      reject("{} was overwritten while it was in use", file_.name());
    TensorStore::read(first, out);
  }

 private:
  [[nodiscard]] uint32_t checksum_of_ends() const {
    const std::string_view bytes = file_.text();
    const std::size_t count = std::min<std::size_t>(bytes.size(), 4096);
    return crc32_of(bytes.substr(bytes.size() - count), crc32_of(bytes.substr(0, count)));
  }

  MappedFile file_;
  Path path_;
  FileStatus opened_;
  uint32_t checksum_;
};

/// Any two letters make a valid id, so a saved error page would pass for tokens. In real tokens,
/// control characters turn up within a few bytes.
bool reads_as_text(std::string_view opening) {
  return std::none_of(opening.begin(), opening.end(),
                      [](unsigned char c) { return c < ' ' && isspace(c) == 0; });
}

/// gzip's magic is also the id 35615, so only a file that does unpack counts as packed.
bool is_packed(const MappedFile& file, DataRules rules) {
  constexpr int64_t kEnoughBytes = 1 << 20;
  try {
    const std::shared_ptr<Input> input = decompressed(open_stored(file.name()), rules);
    if (!input->origin()->is_packed) return false;
    for (int64_t count = 0; count < kEnoughBytes && !input->peek().empty();) {
      count += std::ssize(input->peek());
      input->skip(input->peek().size());
    }
    return true;
  } catch (const InputError&) {
    return false;
  }
}

/// Whether the ids seem to be twice as wide as `Id`. Read as `Id`, every second value is then the
/// upper half of an id, which is 0, or up to 3 for a vocabulary of 262,144.
template <class Id>
bool has_wider_ids(const MappedFile& file) {
  const int64_t pairs = std::min<int64_t>(file.size() / (2 * sizeof(Id)), 1 << 16);
  if (pairs < 8 || file.size() % (2 * sizeof(Id)) != 0) return false;
  const auto* halves = reinterpret_cast<const Id*>(file.text().data());
  Id lower = 0;
  Id upper = 0;
  for (int64_t i = 0; i < pairs; ++i) {
    lower = std::max(lower, halves[2 * i]);
    upper = std::max(upper, halves[2 * i + 1]);
  }
  return (upper == 0 && lower > 0) || (upper < 4 && lower >= 256);
}

std::shared_ptr<const TokenStore> read_headerless(const MappedFile& file,
                                                  const TextOptions& options) {
  const int64_t id_bytes = options.bare_id_type == BareIdType::kUint32 ? 4 : 2;
  const std::string_view advice = options.rules.checks_content ? advice_for(file.text()) : "";
  // Most magics are so short that ids may happen to spell them. These two are not.
  if (!advice.empty() &&
      (file.text().starts_with("\x93NUMPY") || file.text().starts_with("version ")))
    reject("{} is not a token shard: {}", file.name(), advice);
  if (is_other_llmc_file(file) || file.size() % id_bytes != 0 ||
      reads_as_text(file.text().substr(0, 4096)) || is_packed(file, options.rules) ||
      file.text().starts_with("PK\x03\x04")) {
    reject("{} is not a token shard (magic {} or {}) nor bare uint{} ids: {}", file.name(),
           kNarrow.magic, kWide.magic, 8 * id_bytes,
           is_other_llmc_file(file) ? fmt::format("it has the magic {}", magic_of(file))
                                    : file.opening());
  }
  if (options.bare_id_type != BareIdType::kUint16 && options.rules.checks_content) {
    if (has_wider_ids<uint32_t>(file))
      reject("{} seems to hold int64 ids; save them as uint32, and give --bin-dtype uint32",
             file.name());
    if (id_bytes == 2 && has_wider_ids<uint16_t>(file)) {
      reject("{} seems to hold int32 ids; give --bin-dtype uint32, or uint16 if it does not",
             file.name());
    }
  }
  return std::make_shared<MappedShard>(file, 0, id_bytes);
}

bool has_shard_magic(const MappedFile& file) {
  return magic_of(file) == kNarrow.magic || magic_of(file) == kWide.magic;
}

}  // namespace

bool is_shard(const Path& path) {
  if (path == kStdin || !std::filesystem::is_regular_file(path)) return false;
  return path.extension() == ".bin" || has_shard_magic(MappedFile(path));
}

bool is_other_llmc_file(const MappedFile& file) {
  // llm.c's magics are dates.
  return magic_of(file) > 20240000 && magic_of(file) < 20260000 && !has_shard_magic(file);
}

std::shared_ptr<const TokenStore> read_shard(const MappedFile& file, const TextOptions& options) {
  if (!has_shard_magic(file)) return read_headerless(file, options);
  const Kind& kind = magic_of(file) == kWide.magic ? kWide : kNarrow;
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
  return std::make_shared<MappedShard>(file, LlmcHeader::kBytes, kind.width);
}

std::optional<TokenizerMark> tokenizer_mark_of(const MappedFile& file) {
  if (!has_shard_magic(file) || file.size() < LlmcHeader::kBytes) return std::nullopt;
  StoredMark stored;
  std::memcpy(static_cast<void*>(&stored), file.text().substr(StoredMark::kOffset).data(),
              sizeof(stored));
  if (stored.magic != StoredMark::kMagic) return std::nullopt;
  if (stored.version != StoredMark::kVersion) {
    reject("{} names its tokenizer in version {}, and this kiln reads {}; use a newer kiln",
           file.name(), stored.version, StoredMark::kVersion);
  }
  if (stored.vocab < 1)
    reject("{} is damaged: its tokenizer has {} tokens", file.name(), stored.vocab);
  auto* const end = std::find(stored.name.begin(), stored.name.end(), '\0');
  return TokenizerMark{stored.vocab, stored.checksum, escaped({stored.name.begin(), end})};
}

ShardWriter::ShardWriter(Path path, TokenizerMark mark, int64_t tokens_per_shard)
    : path_(std::move(path)),
      parents_(path_),
      mark_(std::move(mark)),
      tokens_per_shard_(tokens_per_shard) {
  reject_if_taken(path_);
  remove_abandoned(path_.parent_path(), path_.stem().string());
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
  const Kind& kind = id_bytes_for(mark_.vocab) == kWide.width ? kWide : kNarrow;
  StoredMark stored{.vocab = static_cast<int32_t>(mark_.vocab), .checksum = mark_.checksum};
  mark_.name.copy(stored.name.data(), stored.name.size());
  std::string header(
      LlmcHeader{{kind.magic, kind.version, static_cast<int32_t>(in_shard_)}}.bytes());
  shards_.back()->rewind();
  shards_.back()->write(
      header.replace(StoredMark::kOffset, sizeof(stored), bytes_of_value(stored)));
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
    if (id_bytes_for(mark_.vocab) == kWide.width) {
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
  const DeferSignals all_or_none;
  std::vector<Path> paths;
  for (const std::unique_ptr<FileWriter>& shard : shards_) {
    paths.push_back(shards_.size() == 1 ? path_ : numbered(paths.size()));
    shard->commit_as(paths.back());
  }
  return paths;
}

}  // namespace kiln
