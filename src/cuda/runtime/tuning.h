#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace kiln::cuda {

/// Which of cuBLASLt's candidates was fastest for each shape. Timings are noisy, and candidates may
/// round differently, so choices are kept on disk for runs to repeat bit for bit.
class Tuning {
 public:
  /// `platform` names the card and the library's version, since choices hold only for those.
  /// Choices in `file`, if one is given, come before those in the user's cache.
  Tuning(const std::string& platform, const std::string& file, bool if_it_suits = false);

  [[nodiscard]] std::optional<std::size_t> find(const std::string& shape) const;
  /// Notes that this process uses the choice.
  void use(const std::string& shape, std::size_t candidate);
  /// Adds new choices to the user's cache.
  void save();
  /// The choices in use, as a file's text; empty if there are none.
  [[nodiscard]] std::string text() const { return used_.empty() ? "" : format(used_); }

 private:
  using Choices = std::map<std::string, std::size_t>;
  [[nodiscard]] std::optional<Choices> read(const std::filesystem::path& path) const;
  [[nodiscard]] std::string format(const Choices& choices) const;

  std::string header_;
  std::filesystem::path cache_;
  Choices known_, used_, unsaved_;
};

}  // namespace kiln::cuda
