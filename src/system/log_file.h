#pragma once

#include "system/file.h"

namespace kiln {

/// A file that grows by whole lines, which are not buffered, so that a killed process loses none.
class LogFile {
 public:
  /// Opens the file for appending, and creates it if need be.
  explicit LogFile(Path path);

  void append(const std::string& line) const { append_bytes(line + "\n"); }
  void append_bytes(std::string_view bytes) const;
  void sync() const { sync_to_disk(path_); }

 private:
  Path path_;
  Descriptor file_;
};

/// Keeps other processes from writing a run into a folder, until it is destroyed or this process
/// dies. It creates the folder, and removes the partial files that a killed writer left there.
class FolderLock {
 public:
  explicit FolderLock(const Path& folder);

 private:
  Descriptor file_;
};

}  // namespace kiln
