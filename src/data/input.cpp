#include "data/input.h"

#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>

#include <cerrno>

#include "core/check.h"
#include "system/utf8.h"

namespace kiln {
namespace {

constexpr std::size_t kBlockBytes = 1 << 16;

class FileInput final : public Input {
 public:
  explicit FileInput(const Path& path)
      : Input(std::make_shared<Origin>(Origin{path, path.filename()})),
        file_(path == kStdin ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (!file_) reject("cannot open {}: {}", name(), last_error());
  }

 protected:
  std::size_t produce(std::span<char> block) override {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file_.get(), block.data(), block.size()));
    if (count < 0) reject("cannot read {}: {}", name(), last_error());
    origin()->stored_bytes_read += count;
    return count;
  }

 private:
  Descriptor file_;
};

class Utf16 final : public Input {
 public:
  explicit Utf16(std::shared_ptr<Input> source)
      : Input(source->origin()), source_(std::move(source)) {}

 protected:
  std::size_t produce(std::span<char> block) override {
    // Six bytes hold the byte-order mark and any one character, so iconv can always go forward.
    const std::string_view bytes = source_->peek(6);
    char* in = const_cast<char*>(bytes.data());
    char* out = block.data();
    std::size_t in_left = bytes.size();
    std::size_t out_left = block.size();
    iconv(converter_.get(), &in, &in_left, &out, &out_left);
    if (out == block.data() && in_left > 0) {
      *out++ = '\xff';
      in_left -= std::min<std::size_t>(in_left, 2);
    }
    source_->skip(bytes.size() - in_left);
    return out - block.data();
  }

 private:
  std::shared_ptr<Input> source_;
  std::unique_ptr<void, int (*)(iconv_t)> converter_{iconv_open("UTF-8", "UTF-16"), iconv_close};
};

}  // namespace

std::string input_name(const Path& path) {
  return path == kStdin ? "standard input" : path.string();
}

std::string_view Input::peek(std::size_t count) {
  while (buffer_.size() - start_ < count && !ended_) {
    buffer_.erase(0, std::exchange(start_, 0));
    const std::size_t held = buffer_.size();
    buffer_.resize(held + kBlockBytes);
    const std::size_t produced = produce(std::span(buffer_).subspan(held));
    buffer_.resize(held + produced);
    ended_ = produced == 0;
  }
  return std::string_view(buffer_).substr(start_);
}

std::shared_ptr<Input> open_stored(const Path& path) { return std::make_shared<FileInput>(path); }

std::shared_ptr<Input> as_utf8(std::shared_ptr<Input> input) {
  const std::string_view opening = input->peek(kUtf8Mark.size());
  if (opening.starts_with("\xff\xfe") || opening.starts_with("\xfe\xff"))
    return std::make_shared<Utf16>(std::move(input));
  if (opening.starts_with(kUtf8Mark)) input->skip(kUtf8Mark.size());
  return input;
}

}  // namespace kiln
