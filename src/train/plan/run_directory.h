#pragma once

#include <optional>

#include "formats/checkpoint.h"
#include "formats/run_files.h"
#include "system/log_file.h"

namespace kiln {

/// What a run's folder held when it was opened. Only a `RunWriter` changes the folder.
class RunDirectory {
 public:
  /// The checkpoint that a run goes on from.
  struct Resumed {
    Path folder;
    Snapshot snapshot;
    RunSettings settings;
    Json line;         ///< Its step's line for metrics.jsonl, without the results of validation.
    std::string base;  ///< The name of an adapter's base.
  };

  enum class Access : uint8_t {
    kWrite,
    kRead,  ///< For the other ranks, which only need the checkpoint.
  };

  /// With write access, it rejects a folder that already holds a run, unless `resume` is set.
  RunDirectory(Path path, bool resume, Access access = Access::kWrite);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const std::optional<Resumed>& resumed() const { return resumed_; }
  /// The settings in run.json, if a run is resumed that stopped before its first checkpoint.
  [[nodiscard]] const std::optional<RunSettings>& unsaved() const { return unsaved_; }
  /// Returns `model`, unless a run is resumed with the --model that it began with. By now that may
  /// be gone, or stand for a later checkpoint or commit, so the adapter's own base or the
  /// checkpoint's shape takes its place.
  [[nodiscard]] std::string model_to_open(const std::string& model) const;
  /// Returns the resumed checkpoint's name and a checksum of its contents, or "none".
  [[nodiscard]] std::string checkpoint_identity() const;
  /// Returns the resumed step's line in metrics.jsonl, if it has a validation loss.
  [[nodiscard]] std::optional<Json> validated_line() const;
  /// Returns the newest checkpoint that the log shows to give finite losses.
  [[nodiscard]] std::optional<Path> last_good_checkpoint() const;

  /// Returns the lock on the folder, which this creates if it is new. It is held while any copy is.
  [[nodiscard]] std::shared_ptr<const FolderLock> locked() const;

 private:
  void reject_if_in_use(bool resume) const;

  Path path_;
  std::shared_ptr<const FolderLock> lock_;  ///< Null if the folder had no run.
  std::optional<Resumed> resumed_;
  std::optional<RunSettings> unsaved_;
};

}  // namespace kiln
