#pragma once

#include "system/json.h"
#include "system/log_file.h"

namespace kiln {

/// Writes a run's metrics as TensorBoard's scalars. Each start of a run has a file of its own.
class TensorBoardWriter {
 public:
  /// It tells TensorBoard to drop what earlier files say of the steps from `first_step` on.
  TensorBoardWriter(const Path& folder, int64_t first_step);

  /// Takes a line of metrics.jsonl. Each number becomes a scalar under its key.
  void write(const Json& line) const;

 private:
  void write_event(int64_t step, const std::string& content) const;

  LogFile file_;
};

}  // namespace kiln
