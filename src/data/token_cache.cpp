#include "data/token_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <deque>
#include <numeric>
#include <thread>

#include "core/host_tensor.h"
#include "data/corpus.h"
#include "data/input.h"
#include "data/shard_tokenizer.h"
#include "system/environment.h"
#include "system/json.h"
#include "system/log.h"
#include "system/status_line.h"
#include "system/utf8.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

constexpr int kCacheVersion = 2;
constexpr int64_t kShardTokens = 1 << 30;
constexpr const char* kIndexName = "index.json";
constexpr const char* kLockName = ".lock";

/// A deque grows without ever holding its contents twice.
template <class Id>
class MemoryStore final : public TokenStore {
 public:
  void append(std::span<const int32_t> tokens) {
    ids_.insert(ids_.end(), tokens.begin(), tokens.end());
  }

  [[nodiscard]] int64_t size() const override { return std::ssize(ids_); }
  void read(int64_t first, std::span<int32_t> out) const override {
    std::copy(ids_.begin() + first, ids_.begin() + first + std::ssize(out), out.begin());
  }

 private:
  std::deque<Id> ids_;
};

/// Shards of kShardTokens each. They are read with pread, so that they take no address space, and
/// kept open, so that clearing the cache does not harm a run.
template <class Id>
class CachedStore final : public TokenStore {
 public:
  /// Rejects shards that do not hold `size` tokens.
  CachedStore(const std::vector<Path>& shards, int64_t size) : size_(size) {
    for (const Path& path : shards) {
      const int64_t count = std::min(kShardTokens, size - kShardTokens * std::ssize(files_));
      const Descriptor& file = files_.emplace_back(open(path.c_str(), O_RDONLY | O_CLOEXEC));
      if (status_of(file.get()).value_or(FileStatus()).size !=
          LlmcHeader::kBytes + count * kIdBytes)
        reject("{} is missing or cut short", path.string());
    }
    if (std::ssize(files_) != ceil_div(size, kShardTokens)) reject("a shard is missing");
  }

  [[nodiscard]] int64_t size() const override { return size_; }
  void read(int64_t first, std::span<int32_t> out) const override {
    std::vector<Id> ids(out.size());
    for (int64_t done = 0; done < std::ssize(ids);) {
      const int64_t offset = (first + done) % kShardTokens;
      const int64_t count = std::min(std::ssize(ids) - done, kShardTokens - offset);
      const ssize_t bytes =
          TEMP_FAILURE_RETRY(pread(files_[(first + done) / kShardTokens].get(), &ids[done],
                                   count * kIdBytes, LlmcHeader::kBytes + offset * kIdBytes));
      if (bytes < kIdBytes)
        fail("cannot read the cached tokens: {}", bytes < 0 ? last_error() : "they were cut short");
      done += bytes / kIdBytes;
    }
    std::copy(ids.begin(), ids.end(), out.begin());
  }

 private:
  static constexpr int64_t kIdBytes = sizeof(Id);

  int64_t size_;
  std::vector<Descriptor> files_;
};

/// A checksum of how the tokenizer encodes. The text of its whole vocabulary, run together, puts
/// its merges and its way of splitting words to work.
uint32_t encoding_checksum(const Tokenizer& tokenizer) {
  std::vector<int32_t> ids(tokenizer.vocab());
  std::iota(ids.begin(), ids.end(), 0);
  const std::string text = repaired_utf8(tokenizer.decode(ids)) + " Café IT'S 1234567.\n\n  \tend";
  ids = {tokenizer.document_start(), tokenizer.document_end().value_or(-1)};
  tokenizer.encoder(false, "the text").encode(text, ids);
  return crc32_of(bytes_of(std::span(ids)), crc32_of(text));
}

/// The cache's folder for one list of files, read in one way. When a file changes, the folder is
/// filled again, so that old tokens do not pile up. Its index is written last, and vouches for it.
template <class Id>
class CacheEntry {
 public:
  /// Call it before the files are read, so that a change during the reading counts as a change.
  CacheEntry(const std::vector<Path>& files, const Tokenizer& tokenizer, const TextOptions& options)
      : tokenizer_(tokenizer), file_count_(files.size()) {
    reading_ = fmt::format("{} {} {} {} {} {} {} {}", options.rules.version,
                           static_cast<int>(options.format), options.raw, options.special_tokens,
                           options.no_special_tokens, options.skip_bad_records,
                           options.literal_quotes, fmt::join(options.fields, "\n"));
    uint32_t name = crc32_of(fmt::format("{} {}", reading_, tokenizer.vocab()));
    for (const Path& path : files) {
      const FileStatus status = status_of(path).value_or(FileStatus());
      is_reusable_ = is_reusable_ && status.is_regular && path != kStdin;
      name = crc32_of(fs::absolute(path).lexically_normal().string() + '\0', name);
      const std::array stamp{static_cast<int64_t>(status.id.inode), status.size, status.modified,
                             status.changed};
      files_checksum_ = crc32_of(bytes_of(std::span(stamp)), files_checksum_);
    }
    folder_ = user_cache_folder() / "kiln" / "tokens" / fmt::format("{:08x}", name);
  }

  /// Nothing if the entry is missing, out of date or damaged.
  [[nodiscard]] std::optional<EncodedText> find() const {
    if (!is_reusable_ || !status_of(folder_ / kIndexName)) return std::nullopt;
    try {
      const MappedFile index(folder_ / kIndexName);
      return read_json_object(index.text(), index.name(),
                              [&](const ParsedJson& json) { return load(json); });
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  /// Waits until no other process, such as another rank, is filling the entry.
  void lock() {
    constexpr mode_t kEveryone = 0666;
    std::error_code ignored;  // Opening the lock reports it.
    fs::create_directories(folder_, ignored);
    lock_ =
        Descriptor(open((folder_ / kLockName).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kEveryone));
    if (!lock_)
      reject("cannot write in {}: {}; XDG_CACHE_HOME can name another place", folder_.string(),
             last_error());
    StatusLine status;
    while (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      status.update("waiting for another process that is tokenizing the same text");
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }

  /// Empties the entry, and moves the tokens so far into it.
  void start(const TokenStore& so_far) {
    log_line(
        fmt::format("The tokens are too many for memory, and are cached in {}", folder_.string()));
    fs::remove(folder_ / kIndexName);
    for (const Path& path : fs::directory_iterator(folder_)) {
      if (path.filename() != kLockName) fs::remove_all(path);
    }
    writer_ = std::make_unique<ShardWriter>(folder_ / "tokens.bin", mark_of(tokenizer_, "of a run"),
                                            kShardTokens);
    std::vector<int32_t> block;
    for (int64_t first = 0; first < so_far.size(); first += std::ssize(block)) {
      block.resize(std::min<int64_t>(1 << 20, so_far.size() - first));
      so_far.read(first, block);
      write(block);
    }
  }

  void write(std::span<const int32_t> tokens) { writer_->write(tokens); }

  [[nodiscard]] EncodedText commit(const std::vector<int64_t>& counts,
                                   const std::vector<std::string>& notices) {
    const std::vector<Path> shards = writer_->commit();
    EncodedText text = open_shards(shards, counts);
    std::vector<std::string> names;
    for (const Path& shard : shards) {
      names.push_back(shard.filename());
      // Nothing can tell whether a pipe has the same text again. The open file serves this process.
      if (!is_reusable_) fs::remove(shard);
    }
    if (is_reusable_) {
      write_file(folder_ / kIndexName, to_lines({{"format", "kiln-token-cache"},
                                                 {"version", kCacheVersion},
                                                 {"stamp", stamp()},
                                                 {"shards", names},
                                                 {"counts", counts},
                                                 {"notices", notices}}));
    }
    return text;
  }

 private:
  [[nodiscard]] std::string stamp() const {
    return fmt::format("{:08x} {:08x} {:08x}", files_checksum_, crc32_of(reading_),
                       encoding_checksum(tokenizer_));
  }

  [[nodiscard]] static EncodedText open_shards(const std::vector<Path>& shards,
                                               const std::vector<int64_t>& counts) {
    const int64_t size = std::accumulate(counts.begin(), counts.end(), int64_t{0});
    return {std::make_shared<CachedStore<Id>>(shards, size), counts};
  }

  [[nodiscard]] std::optional<EncodedText> load(const ParsedJson& index) const {
    if (index.at("version") != kCacheVersion || index.at("stamp") != stamp() ||
        index.at("counts").size() != file_count_)
      return std::nullopt;
    std::vector<Path> shards;
    for (const ParsedJson& name : index.at("shards"))
      shards.push_back(folder_ / name.get<std::string>());
    std::vector<int64_t> counts;
    for (const ParsedJson& count : index.at("counts"))
      counts.push_back(whole_number(count, 0, int64_t{1} << 44, kIndexName, "a count"));
    EncodedText text = open_shards(shards, counts);
    log_line(fmt::format("Using the tokens that are cached in {}", folder_.string()));
    for (const ParsedJson& notice : index.at("notices")) notice_once(notice.get<std::string>());
    return text;
  }

  const Tokenizer& tokenizer_;
  std::size_t file_count_;
  std::string reading_;  ///< The options that change the tokens.
  uint32_t files_checksum_ = 0;
  bool is_reusable_ = true;
  Path folder_;
  Descriptor lock_{-1};
  std::unique_ptr<ShardWriter> writer_;
};

template <class Id>
EncodedText encode_as(const std::vector<Path>& files, const Tokenizer& tokenizer,
                      const TextOptions& options) {
  CacheEntry<Id> entry(files, tokenizer, options);
  std::optional<EncodedText> cached = entry.find();
  if (cached) return *cached;

  const int64_t most_in_memory =
      std::min(options.memory_mib << 20, free_host_memory() / 8) / int64_t{sizeof(Id)};
  auto memory = std::make_shared<MemoryStore<Id>>();
  std::vector<int64_t> counts(files.size());
  const auto take = [&](std::span<const int32_t> tokens, std::size_t file) {
    counts[file] += std::ssize(tokens);
    if (memory && memory->size() + std::ssize(tokens) > most_in_memory) {
      entry.lock();
      cached = entry.find();
      if (cached) return false;
      entry.start(*std::exchange(memory, nullptr));
    }
    memory ? memory->append(tokens) : entry.write(tokens);
    return true;
  };
  const std::vector<std::string> notices = encode_files(files, tokenizer, options, take);
  if (cached) return *cached;
  return memory ? EncodedText{memory, counts} : entry.commit(counts, notices);
}

}  // namespace

EncodedText encode_or_reuse(const std::vector<Path>& files, const Tokenizer& tokenizer,
                            const TextOptions& options) {
  return id_bytes_for(tokenizer.vocab()) == 2 ? encode_as<uint16_t>(files, tokenizer, options)
                                              : encode_as<int32_t>(files, tokenizer, options);
}

}  // namespace kiln
