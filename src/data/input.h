#pragma once

#include <memory>
#include <string>

#include "system/file.h"

namespace kiln {

/// The path that means standard input.
inline constexpr std::string_view kStdin = "-";

/// Bytes that are read once, in order.
class Input {
 public:
  virtual ~Input() = default;
  /// The next bytes, which stay valid until the next call. Empty only at the end.
  [[nodiscard]] virtual std::string_view next() = 0;
  /// How much of the file itself has been read.
  [[nodiscard]] virtual int64_t stored_bytes_read() const = 0;
};

/// A file, a pipe or standard input. gzip and zstd are known by their first bytes, and unpacked.
/// With `to_utf8`, a byte-order mark is dropped, and UTF-16 that had one is converted. Faulty
/// UTF-16 gives a byte that is not UTF-8, so that the text's reader reports it with its line.
[[nodiscard]] std::unique_ptr<Input> open_input(const Path& path, bool to_utf8);

/// For messages.
[[nodiscard]] std::string input_name(const Path& path);
/// Whether a file that starts so is taken for gzip or zstd.
[[nodiscard]] bool looks_packed(std::string_view opening);
/// Whether it needs unpacking or converting.
[[nodiscard]] bool is_packed_or_marked(std::string_view opening);

}  // namespace kiln
