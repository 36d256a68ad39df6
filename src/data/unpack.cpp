// Compressed files and archives. libarchive reads all but gzip and zstd: it ignores gzip's
// checksum, so that damage would pass unnoticed, and it refuses zstd's long windows.

#include <archive.h>
#include <archive_entry.h>
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>

#include "core/check.h"
#include "core/parse.h"
#include "data/input.h"

namespace kiln {
namespace {

using namespace std::string_view_literals;

class Gzip final : public Input {
 public:
  explicit Gzip(std::shared_ptr<Input> source)
      : Input(source->origin()), source_(std::move(source)) {
    constexpr int kGzipWrapper = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kGzipWrapper) != Z_OK) fail("cannot start zlib");
  }
  ~Gzip() override { inflateEnd(&stream_); }

 protected:
  std::size_t produce(std::span<char> block) override {
    stream_.next_out = reinterpret_cast<Bytef*>(block.data());
    stream_.avail_out = block.size();
    while (stream_.avail_out == block.size()) {
      // After a whole member comes the end of the file, another member, or zeros as padding.
      while (status_ == Z_STREAM_END && source_->peek().starts_with('\0')) source_->skip(1);
      const std::string_view bytes = source_->peek();
      if (status_ == Z_STREAM_END && bytes.empty()) break;
      if (status_ == Z_STREAM_END) inflateReset(&stream_);
      stream_.next_in = reinterpret_cast<const Bytef*>(bytes.data());
      stream_.avail_in = bytes.size();
      status_ = inflate(&stream_, Z_NO_FLUSH);
      source_->skip(bytes.size() - stream_.avail_in);
      if (status_ == Z_BUF_ERROR) reject("{} is cut short: its gzip stream has no end", name());
      if (status_ != Z_OK && status_ != Z_STREAM_END) {
        reject("{} is a damaged gzip file: {}", name(),
               stream_.msg != nullptr ? stream_.msg : zError(status_));
      }
    }
    return block.size() - stream_.avail_out;
  }

 private:
  std::shared_ptr<Input> source_;
  z_stream stream_{};
  int status_ = Z_OK;
};

class Zstd final : public Input {
 public:
  explicit Zstd(std::shared_ptr<Input> source)
      : Input(source->origin()), source_(std::move(source)) {
    ZSTD_DCtx_setParameter(stream_.get(), ZSTD_d_windowLogMax,
                           ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
  }

 protected:
  std::size_t produce(std::span<char> block) override {
    ZSTD_outBuffer out{block.data(), block.size(), 0};
    while (out.pos == 0 && !(frame_is_whole_ && source_->peek().empty())) {
      const std::string_view bytes = source_->peek();
      ZSTD_inBuffer in{bytes.data(), bytes.size(), 0};
      const std::size_t status = ZSTD_decompressStream(stream_.get(), &out, &in);
      source_->skip(in.pos);
      if (ZSTD_isError(status) != 0)
        reject("cannot unpack the zstd file {}: {}", name(), ZSTD_getErrorName(status));
      frame_is_whole_ = status == 0;
      if (bytes.empty() && out.pos == 0 && !frame_is_whole_)
        reject("{} is cut short: its zstd stream has no end", name());
    }
    return out.pos;
  }

 private:
  std::shared_ptr<Input> source_;
  std::unique_ptr<ZSTD_DStream, std::size_t (*)(ZSTD_DStream*)> stream_{ZSTD_createDStream(),
                                                                        ZSTD_freeDStream};
  bool frame_is_whole_ = false;
};

/// Whatever libarchive reads with the given filters and formats.
class Libarchive final : public Input {
 public:
  Libarchive(std::shared_ptr<Input> source, std::initializer_list<int (*)(archive*)> supports)
      : Input(source->origin()), source_(std::move(source)) {
    for (const auto support : supports) support(archive_.get());
    check(archive_read_open(archive_.get(), this, nullptr, supply, nullptr) == ARCHIVE_OK);
    member_ = next_file().value_or("");
    if (member_.empty()) reject("{} is an archive with no file in it", name());
  }

  [[nodiscard]] const Path& member() const { return member_; }

 protected:
  std::size_t produce(std::span<char> block) override {
    const la_ssize_t count = archive_read_data(archive_.get(), block.data(), block.size());
    check(count >= 0);
    if (const std::optional<Path> second = count == 0 ? next_file() : std::nullopt) {
      reject("{} is an archive of several files ({}, {}); unpack it, and give the folder", name(),
             member_.string(), second->string());
    }
    return count;
  }

 private:
  /// An exception must not pass through libarchive's C code, so it waits for `check`.
  static la_ssize_t supply(archive* /*reader*/, void* object, const void** block) {
    auto& self = *static_cast<Libarchive*>(object);
    try {
      const std::string_view bytes = self.source_->peek();
      self.source_->skip(bytes.size());
      *block = bytes.data();
      return std::ssize(bytes);
    } catch (...) {
      self.error_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  void check(bool succeeded) const {
    if (error_) std::rethrow_exception(error_);
    if (succeeded) return;
    const char* reason = archive_error_string(archive_.get());
    reject("cannot unpack {}: {}", name(),
           reason != nullptr ? reason : "it is damaged or cut short");
  }

  /// Passes over folders and hidden files, which macOS adds to its archives.
  std::optional<Path> next_file() {
    archive_entry* entry = nullptr;
    for (int status = 0;
         (status = archive_read_next_header(archive_.get(), &entry)) != ARCHIVE_EOF;) {
      check(status == ARCHIVE_OK || status == ARCHIVE_WARN);
      const char* stored_name = archive_entry_pathname(entry);
      // A name that the locale cannot spell is missing. The archive's own name then has to do.
      Path path = stored_name != nullptr ? Path(stored_name) : origin()->inner_name.stem();
      if (archive_entry_filetype(entry) == AE_IFREG && !path.filename().string().starts_with('.'))
        return path;
    }
    // A checksum at the very end of a compressed archive is only seen by reading on.
    while (!source_->peek().empty()) source_->skip(source_->peek().size());
    return std::nullopt;
  }

  std::shared_ptr<Input> source_;
  std::exception_ptr error_;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
  Path member_;
};

bool has_at(std::string_view bytes, std::size_t offset, std::string_view magic) {
  return bytes.size() >= offset && bytes.substr(offset).starts_with(magic);
}

/// Null if the input is not compressed.
std::shared_ptr<Input> decompressor_for(const std::shared_ptr<Input>& input, DataRules rules) {
  const std::string_view opening = input->peek(10);
  if (opening.starts_with("\x1f\x8b")) return std::make_shared<Gzip>(input);
  // Parallel zstd compressors open with a skippable frame, which has the second magic.
  if (opening.starts_with("\x28\xb5\x2f\xfd") || opening.starts_with("P*M\x18"))
    return std::make_shared<Zstd>(input);
  const bool is_other = opening.starts_with("\xfd\x37zXZ") ||
                        opening.starts_with("\x04\x22M\x18") ||
                        (opening.starts_with("BZh") && has_at(opening, 4, "1AY&SY"));
  if (!is_other || !rules.all_formats) return nullptr;
  return std::make_shared<Libarchive>(
      input, std::initializer_list<int (*)(archive*)>{
                 archive_read_support_filter_xz, archive_read_support_filter_bzip2,
                 archive_read_support_filter_lz4, archive_read_support_format_raw});
}

}  // namespace

std::shared_ptr<Input> decompressed(std::shared_ptr<Input> input, DataRules rules) {
  constexpr std::array kExtensions{".gz"sv, ".zst"sv, ".zstd"sv, ".xz"sv, ".bz2"sv, ".lz4"sv};
  // A browser may unpack a download and keep its name, so the extension goes in either case.
  Path& name = input->origin()->inner_name;
  const std::string extension =
      rules.all_formats ? lower_case(name.extension().string()) : name.extension().string();
  const auto* last = rules.all_formats ? kExtensions.end() : kExtensions.begin() + 3;
  if (std::find(kExtensions.begin(), last, extension) != last) name = name.stem();

  std::shared_ptr<Input> decompressor = decompressor_for(input, rules);
  if (!decompressor) return input;
  input->origin()->is_packed = true;
  return decompressor;
}

bool is_archive(Input& input) {
  const std::string_view opening = input.peek(512);
  return opening.starts_with("PK\x03\x04") || has_at(opening, 257, "ustar\0"sv) ||
         has_at(opening, 257, "ustar  \0"sv);
}

std::shared_ptr<Input> only_file_in(std::shared_ptr<Input> archive) {
  const auto file = std::make_shared<Libarchive>(
      std::move(archive),
      std::initializer_list<int (*)(::archive*)>{archive_read_support_format_zip_streamable,
                                                 archive_read_support_format_tar});
  file->origin()->inner_name = file->member().filename();
  file->origin()->is_packed = true;
  return file;
}

}  // namespace kiln
