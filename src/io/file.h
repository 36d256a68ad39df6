#pragma once

#include <array>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string_view>

#include "core/numeric.h"
#include "kiln/tensor.h"

namespace kiln {

using Path = std::filesystem::path;

/// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(Path path);

  [[nodiscard]] std::string name() const { return path_.string(); }
  [[nodiscard]] int64_t size() const { return bytes_.size(); }
  [[nodiscard]] std::string_view text() const;
  /// Part of the file, which keeps the mapping alive. It must not be written to.
  [[nodiscard]] Tensor view(int64_t offset, const Shape& shape, DType dtype) const;
  /// What the file starts with, for a message about a file of the wrong kind.
  [[nodiscard]] std::string opening() const;

 private:
  Path path_;
  Tensor bytes_;
};

/// Writes under a temporary name, and takes the real one only when all is on the disk.
class FileWriter {
 public:
  explicit FileWriter(Path path);
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;
  ~FileWriter();

  void write(std::string_view bytes);
  void write(const Tensor& host);
  void commit();

 private:
  [[noreturn]] void fail_with_errno() const;

  Path path_;
  Path partial_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

void write_file(const Path& path, std::string_view bytes);
/// Creates the folder and its parents, or says why it cannot.
void make_folder(const Path& path);

/// The 256 words that open each of llm.c's files: magic, version, then the format's own.
struct LlmcHeader {
  static constexpr int64_t kBytes = 1024;
  std::array<int32_t, 256> words{};

  /// Rejects a file that is too short or has another magic. `kind` names the format.
  static LlmcHeader read(const MappedFile& file, int32_t magic, std::string_view kind);
  [[nodiscard]] int32_t version() const { return words[1]; }
  [[nodiscard]] std::string_view bytes() const;
};

/// The file's first word, or 0 if it is shorter than that.
[[nodiscard]] int32_t magic_of(const MappedFile& file);

}  // namespace kiln
