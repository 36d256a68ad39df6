#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace kiln::cuda {

/// Remembers which of cuBLASLt's candidate algorithms was fastest for each shape. Timings are
/// noisy, and candidates may round differently, so choices are kept on disk for runs to repeat bit
/// for bit.
class Tuning {
 public:
  /// `platform` names the card and the library's version, since choices hold only for those.
  /// Choices in `file`, if one is given, take priority over those in the user's cache. If that file
  /// is missing or is for another platform, it is rejected, or ignored if `file_is_optional`.
  Tuning(const std::string& platform, const std::string& file, bool file_is_optional = false);

  [[nodiscard]] std::optional<std::size_t> find(const std::string& shape) const;
  /// Notes that this process uses the choice.
  void use(const std::string& shape, std::size_t candidate);
  /// Adds new choices to the user's cache.
  void save();
  /// Returns the choices in use as the text of a tuning file, or an empty string if there are none.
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
