#pragma once

#include <array>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "core/numeric.h"
#include "kiln/tensor.h"
#include "system/partial_output.h"

namespace kiln {

/// Owns a file descriptor, and closes it. It converts to false if opening failed.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// Tells files apart, whatever names or links lead to them.
struct FileId {
  uint64_t device = 0;
  uint64_t inode = 0;

  auto operator<=>(const FileId&) const = default;
};

/// What the file system says of a file at one moment.
struct FileStatus {
  FileId id;
  int64_t size = 0;
  int64_t modified =
      0;  ///< When its bytes last changed, in nanoseconds. Programs can set this time.
  int64_t changed = 0;  ///< When anything about it last changed, which programs cannot set.
  bool is_regular = false;
};

/// Follows links. Returns nothing if there is no such file.
[[nodiscard]] std::optional<FileStatus> status_of(const Path& path);
[[nodiscard]] std::optional<FileStatus> status_of(int descriptor);

/// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(Path path);

  [[nodiscard]] std::string name() const { return path_.string(); }
  [[nodiscard]] int64_t size() const { return bytes_.size(); }
  [[nodiscard]] std::string_view text() const;
  /// Returns part of the file as a tensor, which keeps the mapping alive and must not be written
  /// to.
  [[nodiscard]] Tensor view(int64_t offset, const Shape& shape, DType dtype) const;
  /// Describes what the file starts with, for a message about a file of the wrong kind.
  [[nodiscard]] std::string opening() const;
  /// Gives back the memory of the pages that have been read. They can be read again.
  void release_pages() const;

 private:
  Path path_;
  Tensor bytes_;
};

/// Writes a file under a temporary name, and renames it on `commit`, when all of it is on the disk.
/// Without a commit, the destructor removes it.
class FileWriter {
 public:
  explicit FileWriter(Path path, IfTaken if_taken = IfTaken::kRefuse);

  void write(std::string_view bytes);
  void write(const Tensor& host);
  /// Goes back to the start of the file, to overwrite its header.
  void rewind();
  /// Syncs the file to the disk and closes it, still under the temporary name.
  void close();
  [[nodiscard]] const Path& partial_path() const { return partial_.path(); }
  void commit() { commit_as(path_); }
  void commit_as(const Path& path);

 private:
  [[noreturn]] void fail_with_errno() const;

  Path path_;
  IfTaken if_taken_;
  PartialOutput partial_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, std::fclose};
};

/// Replaces any file of that name, so the caller must know that such a file is kiln's own.
void write_file(const Path& path, std::string_view bytes);
/// Has `fill` write into a new folder, which takes the name `path` when it is whole and on the
/// disk. Nothing but an empty folder may have that name.
void write_folder(const Path& path, const std::function<void(const Path&)>& fill);
/// Creates the folder and its parents, or says why it cannot.
void make_folder(const Path& path);
/// Renames the folder first, so that a removal that is cut short does not look like damage.
void remove_folder(const Path& path);
/// Calls fsync on a file, or on a folder so that the names in it survive a power cut.
void sync_to_disk(const Path& path);

/// Whether anything but an empty folder has this name.
[[nodiscard]] bool is_taken(const Path& path);
void reject_if_taken(const Path& path);

/// Returns the message for errno.
[[nodiscard]] std::string last_error();
/// Returns the bytes with \xNN in place of each that is not printable ASCII.
[[nodiscard]] std::string escaped(std::string_view bytes);
/// Returns the CRC-32 of the bytes, continuing from `before`, the CRC-32 of those that precede
/// them.
[[nodiscard]] uint32_t crc32_of(std::string_view bytes, uint32_t before = 0);

template <class T, std::size_t Extent>
[[nodiscard]] std::string_view bytes_of(std::span<T, Extent> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <class T>
[[nodiscard]] std::string_view bytes_of_value(const T& value) {
  return bytes_of(std::span(&value, 1));
}

/// The 256 words that open each of llm.c's files: magic, version, then the format's own.
struct LlmcHeader {
  static constexpr int64_t kBytes = 1024;
  std::array<int32_t, 256> words{};

  /// Rejects a file that is too short or has another magic. `kind` names the format.
  static LlmcHeader read(const MappedFile& file, int32_t magic, std::string_view kind);
  [[nodiscard]] int32_t version() const { return words[1]; }
  [[nodiscard]] std::string_view bytes() const { return bytes_of(std::span(words)); }
};

/// The file's first word, or 0 if it is shorter than that.
[[nodiscard]] int32_t magic_of(const MappedFile& file);

}  // namespace kiln
