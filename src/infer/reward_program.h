#pragma once

#include <sys/types.h>
#include <optional>
#include <string>

namespace kiln {

/// A user's program that judges answers. It is started once, without a shell, and gets a line on
/// its standard input for each line that it must write.
class RewardProgram {
 public:
  /// Rejects a path that cannot be run.
  explicit RewardProgram(std::string path);
  RewardProgram(const RewardProgram&) = delete;
  RewardProgram& operator=(const RewardProgram&) = delete;
  ~RewardProgram();

  /// Returns its finite number, or nothing for `null`. Any other reply, or none in time, is
  /// rejected.
  [[nodiscard]] std::optional<double> ask(const std::string& line);

 private:
  [[noreturn]] void reject_silence() const;

  std::string path_;
  pid_t process_ = 0;
  int socket_ = -1;
};

}  // namespace kiln
