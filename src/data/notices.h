#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace kiln {

/// Notices about data, where thousands of files or records may deserve the same one. The first of
/// each kind is printed at once, and the rest are counted. Several threads may add to it.
class Notices {
 public:
  /// `kind` follows a count, as in "3 files were read as plain text".
  void add(const std::string& kind, const std::string& text, int64_t count = 1);
  /// Prints a notice that stands alone.
  void print(const std::string& text);
  /// Prints the count of each kind that came more than once.
  void print_totals();
  [[nodiscard]] const std::vector<std::string>& printed() const { return printed_; }

 private:
  std::recursive_mutex mutex_;
  std::map<std::string, int64_t> counts_;
  std::vector<std::string> printed_;
};

}  // namespace kiln
