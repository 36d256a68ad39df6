#pragma once

#include "system/file.h"

namespace kiln {

/// A file that grows by whole lines, each handed to the system at once.
class LogFile {
 public:
  /// Keeps what the file has.
  explicit LogFile(Path path);

  void append(const std::string& line) const;
  void sync() const { sync_to_disk(path_); }

 private:
  Path path_;
  Descriptor file_;
};

/// Keeps other processes from writing a run into a folder, until this one ends in whatever way. It
/// makes the folder, and clears away what a killed writer left half done.
class FolderLock {
 public:
  explicit FolderLock(const Path& folder);

 private:
  Descriptor file_;
};

}  // namespace kiln
