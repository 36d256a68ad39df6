#include "data/input.h"

#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <cerrno>
#include <utility>

#include "core/check.h"
#include "system/utf8.h"

namespace kiln {
namespace {

constexpr std::size_t kBlockBytes = 1 << 16;

bool is_gzip(std::string_view opening) { return opening.starts_with("\x1f\x8b"); }
bool is_zstd(std::string_view opening) {
  // Parallel compressors open with a skippable frame.
  return opening.starts_with("\x28\xb5\x2f\xfd") || opening.starts_with("P*M\x18");
}
bool is_utf16(std::string_view opening) {
  return opening.starts_with("\xff\xfe") || opening.starts_with("\xfe\xff");
}

class FileInput final : public Input {
 public:
  explicit FileInput(const Path& path)
      : name_(input_name(path)),
        file_(path == kStdin ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (!file_) reject("cannot open {}: {}", name_, last_error());
  }

  std::string_view next() override {
    ssize_t count = read(file_.get(), block_.data(), block_.size());
    while (count < 0 && errno == EINTR) count = read(file_.get(), block_.data(), block_.size());
    if (count < 0) reject("cannot read {}: {}", name_, last_error());
    read_ += count;
    return {block_.data(), static_cast<std::size_t>(count)};
  }
  [[nodiscard]] int64_t stored_bytes_read() const override { return read_; }

 private:
  std::string name_;
  Descriptor file_;
  std::string block_ = std::string(kBlockBytes, '\0');
  int64_t read_ = 0;
};

/// Reads ahead, so that the kind of an input can be told even if it is a pipe.
class Peeked final : public Input {
 public:
  explicit Peeked(std::unique_ptr<Input> source) : source_(std::move(source)) {
    while (opening_.size() < 4 && !ended_) {
      const std::string_view bytes = source_->next();
      opening_ += bytes;
      ended_ = bytes.empty();
    }
    unread_ = opening_;
  }

  [[nodiscard]] std::string_view opening() const { return opening_; }
  void skip(std::size_t count) { unread_.remove_prefix(count); }

  std::string_view next() override {
    return !unread_.empty() || ended_ ? std::exchange(unread_, {}) : source_->next();
  }
  [[nodiscard]] int64_t stored_bytes_read() const override { return source_->stored_bytes_read(); }

 private:
  std::unique_ptr<Input> source_;
  std::string opening_;
  std::string_view unread_;
  bool ended_ = false;
};

/// An input that is made from another.
class Filter : public Input {
 public:
  std::string_view next() final {
    while (true) {
      // A full block may have left more to come from the bytes that were taken already.
      if (unread_.empty() && !filled_) {
        unread_ = source_->next();
        if (unread_.empty()) return finish();
      }
      const std::size_t count = convert(unread_, block_);
      filled_ = count == block_.size();
      if (count > 0) return {block_.data(), count};
    }
  }
  [[nodiscard]] int64_t stored_bytes_read() const final { return source_->stored_bytes_read(); }

 protected:
  explicit Filter(std::unique_ptr<Input> source) : source_(std::move(source)) {}

  /// Takes what it uses off `from`, and returns how much of `to` it filled.
  virtual std::size_t convert(std::string_view& from, std::string& to) = 0;
  /// The last bytes, once the source has ended.
  virtual std::string_view finish() = 0;

 private:
  std::unique_ptr<Input> source_;
  std::string_view unread_;
  std::string block_ = std::string(2 * kBlockBytes, '\0');
  bool filled_ = false;
};

class Gzip final : public Filter {
 public:
  Gzip(std::unique_ptr<Input> source, std::string name)
      : Filter(std::move(source)), name_(std::move(name)) {
    constexpr int kGzipWrapper = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kGzipWrapper) != Z_OK) fail("cannot start zlib");
  }
  Gzip(const Gzip&) = delete;
  Gzip& operator=(const Gzip&) = delete;
  ~Gzip() override { inflateEnd(&stream_); }

 protected:
  std::size_t convert(std::string_view& from, std::string& to) override {
    if (whole_) {  // Another member may follow, or zeros that pad the file.
      from.remove_prefix(std::min(from.size(), from.find_first_not_of('\0')));
      if (from.empty()) return 0;
      inflateReset(&stream_);
    }
    stream_.next_in = reinterpret_cast<const Bytef*>(from.data());
    stream_.avail_in = from.size();
    stream_.next_out = reinterpret_cast<Bytef*>(to.data());
    stream_.avail_out = to.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    whole_ = status == Z_STREAM_END;
    if (!whole_ && status != Z_OK && status != Z_BUF_ERROR) {
      reject("{} is a damaged gzip file: {}", name_,
             stream_.msg != nullptr ? stream_.msg : zError(status));
    }
    from.remove_prefix(from.size() - stream_.avail_in);
    return to.size() - stream_.avail_out;
  }
  std::string_view finish() override {
    if (!whole_) reject("{} is cut short: its gzip stream has no end", name_);
    return {};
  }

 private:
  std::string name_;
  z_stream stream_{};
  bool whole_ = false;
};

class Zstd final : public Filter {
 public:
  Zstd(std::unique_ptr<Input> source, std::string name)
      : Filter(std::move(source)), name_(std::move(name)) {}

 protected:
  std::size_t convert(std::string_view& from, std::string& to) override {
    if (whole_ && from.empty()) return 0;
    ZSTD_inBuffer in{from.data(), from.size(), 0};
    ZSTD_outBuffer out{to.data(), to.size(), 0};
    const std::size_t status = ZSTD_decompressStream(stream_.get(), &out, &in);
    if (ZSTD_isError(status) != 0)
      reject("cannot unpack the zstd file {}: {}", name_, ZSTD_getErrorName(status));
    whole_ = status == 0;
    from.remove_prefix(in.pos);
    return out.pos;
  }
  std::string_view finish() override {
    if (!whole_) reject("{} is cut short: its zstd stream has no end", name_);
    return {};
  }

 private:
  std::string name_;
  std::unique_ptr<ZSTD_DStream, std::size_t (*)(ZSTD_DStream*)> stream_{ZSTD_createDStream(),
                                                                        ZSTD_freeDStream};
  bool whole_ = false;
};

class Utf16 final : public Filter {
 public:
  explicit Utf16(std::unique_ptr<Input> source) : Filter(std::move(source)) {}

 protected:
  std::size_t convert(std::string_view& from, std::string& to) override {
    // Two bytes become at most three, so all of this fits.
    const std::string_view taken = from.substr(0, kBlockBytes);
    from.remove_prefix(taken.size());
    held_ += taken;
    char* in = held_.data();
    char* out = to.data();
    std::size_t in_left = held_.size();
    std::size_t out_left = to.size();
    errno = 0;
    iconv(converter_.get(), &in, &in_left, &out, &out_left);
    if (errno == EILSEQ) {
      *out++ = kFault[0];
      in_left = 0;
    }
    held_.erase(0, held_.size() - in_left);
    return out - to.data();
  }
  std::string_view finish() override { return std::exchange(held_, {}).empty() ? "" : kFault; }

 private:
  static constexpr std::string_view kFault = "\xff";
  std::unique_ptr<void, int (*)(iconv_t)> converter_{iconv_open("UTF-8", "UTF-16"), iconv_close};
  std::string held_;  ///< The start of a character.
};

}  // namespace

std::unique_ptr<Input> open_input(const Path& path, bool to_utf8) {
  auto input = std::make_unique<Peeked>(std::make_unique<FileInput>(path));
  if (is_gzip(input->opening())) {
    input = std::make_unique<Peeked>(std::make_unique<Gzip>(std::move(input), input_name(path)));
  } else if (is_zstd(input->opening())) {
    input = std::make_unique<Peeked>(std::make_unique<Zstd>(std::move(input), input_name(path)));
  }
  if (to_utf8 && is_utf16(input->opening())) return std::make_unique<Utf16>(std::move(input));
  if (to_utf8 && input->opening().starts_with(kUtf8Mark)) input->skip(kUtf8Mark.size());
  return input;
}

std::string input_name(const Path& path) {
  return path == kStdin ? "standard input" : path.string();
}

bool looks_packed(std::string_view opening) { return is_gzip(opening) || is_zstd(opening); }

bool is_packed_or_marked(std::string_view opening) {
  return looks_packed(opening) || is_utf16(opening) || opening.starts_with(kUtf8Mark);
}

}  // namespace kiln
