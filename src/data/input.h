#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "data/options.h"
#include "system/file.h"

namespace kiln {

/// The path that means standard input.
inline constexpr std::string_view kStdin = "-";

/// The name that messages give a path.
[[nodiscard]] std::string input_name(const Path& path);

/// A buffered stream of bytes, read once from start to end.
class Input {
 public:
  /// What an input shares with the decoders that are stacked on it.
  struct Origin {
    Path path;
    Path inner_name;  ///< Tells the format: "a.csv" for a.csv.gz, or the name inside an archive.
    bool is_packed = false;
    int64_t stored_bytes_read = 0;  ///< Of the file on the disk, for showing progress.
  };

  explicit Input(std::shared_ptr<Origin> origin) : origin_(std::move(origin)) {}
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  virtual ~Input() = default;

  /// The unread bytes in the buffer: at least `count`, unless the input ends before that. They stay
  /// valid until the next call of `peek`.
  [[nodiscard]] std::string_view peek(std::size_t count = 1);
  /// Consumes bytes that `peek` has shown.
  void skip(std::size_t count) { start_ += count; }

  [[nodiscard]] const std::shared_ptr<Origin>& origin() const { return origin_; }
  [[nodiscard]] std::string name() const { return input_name(origin_->path); }

 protected:
  /// Fills the start of `block`, and returns how many bytes it wrote. 0 means the end.
  virtual std::size_t produce(std::span<char> block) = 0;

 private:
  std::shared_ptr<Origin> origin_;
  std::string buffer_;
  std::size_t start_ = 0;
  bool ended_ = false;
};

/// The bytes of a file, a pipe or standard input, as they are stored.
[[nodiscard]] std::shared_ptr<Input> open_stored(const Path& path);
/// Decompresses gzip, zstd, xz, bzip2 and LZ4, which are known by their first bytes.
[[nodiscard]] std::shared_ptr<Input> decompressed(std::shared_ptr<Input> input, DataRules rules);
/// Whether the input is a zip or tar archive.
[[nodiscard]] bool is_archive(Input& input);
/// The one file in an archive. A second file is rejected when the reading gets to it.
[[nodiscard]] std::shared_ptr<Input> only_file_in(std::shared_ptr<Input> archive);
/// Drops a byte-order mark, and converts UTF-16 that had one. Faulty UTF-16 gives a byte that is
/// not UTF-8, so that the text's reader reports it with its line.
[[nodiscard]] std::shared_ptr<Input> as_utf8(std::shared_ptr<Input> input);

}  // namespace kiln
