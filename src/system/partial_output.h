#pragma once

// Each file or folder that kiln writes has a temporary name until it is whole. An error or a signal
// removes it, and after `kill -9` the next writer of the same name does.

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace kiln {

using Path = std::filesystem::path;

/// What a writer does if its output's name is in use.
enum class IfTaken : uint8_t { kRefuse, kReplace };

/// Owns the temporary name of an output, and removes whatever still has that name at the end.
class PartialOutput {
 public:
  /// Picks a free name beside `destination`. The caller creates the file or the folder.
  explicit PartialOutput(const Path& destination);
  PartialOutput(const PartialOutput&) = delete;
  PartialOutput& operator=(const PartialOutput&) = delete;
  ~PartialOutput();

  [[nodiscard]] const Path& path() const { return path_; }
  /// Renames the output, and syncs the new name to the disk.
  void commit_as(const Path& destination, IfTaken if_taken) const;

 private:
  Path path_;
};

/// Creates the folders above an output. At the end it removes those of them that are still empty,
/// as they are if the output has failed.
class ParentFolders {
 public:
  explicit ParentFolders(const Path& output);
  ParentFolders(const ParentFolders&) = delete;
  ParentFolders& operator=(const ParentFolders&) = delete;
  ~ParentFolders();

 private:
  std::vector<Path> made_;  ///< The deepest first.
};

/// While this object lives, `discard_partial_outputs` waits. Code that creates or renames an output
/// holds one, so that a signal finds the work either done or not begun. They may nest.
class DeferSignals {
 public:
  DeferSignals();
  DeferSignals(const DeferSignals&) = delete;
  DeferSignals& operator=(const DeferSignals&) = delete;
  ~DeferSignals();

 private:
  sigset_t before_{};
};

/// Removes the unfinished outputs of a process that is about to end with no unwinding. Any thread
/// that starts or commits an output afterwards waits for good. A signal handler may call this.
void discard_partial_outputs();

[[nodiscard]] bool is_partial_name(const Path& path);
/// Tells writers in other containers and on other machines that an open, unfinished output is
/// alive.
void mark_in_use(int descriptor);
/// Removes what killed processes left half written in a folder, if its name starts with `prefix`.
void remove_abandoned(const Path& folder, std::string_view prefix);

}  // namespace kiln
