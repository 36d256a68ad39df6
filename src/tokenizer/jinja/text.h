#pragma once

// Strings that remember where each of their bytes came from, and the limit on a template's work.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::jinja {

/// Limits the work of this thread's templates while it lives. The unit is a byte that is copied or
/// searched, so the limit bounds memory as well as time.
class Budget {
 public:
  explicit Budget(std::size_t units);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();
};

/// The cost of one step of the interpreter, and of one item of a list.
inline constexpr std::size_t kStepCost = 32;
/// The most bytes in one value, and so in a template's output.
inline constexpr std::size_t kLargestValue = 64 << 20;

/// Throws an InputError if the thread's budget is used up.
void spend(std::size_t units);

/// Where a byte came from. The template's own are 0, and the caller numbers the rest.
using Origin = char32_t;
/// This bit is added to the origin of all that is written inside `{% generation %}`.
inline constexpr Origin kGenerated = 0x80000000;

/// UTF-8, with an origin for each byte.
struct Text {
  std::string bytes;
  std::u32string origins;

  Text() = default;
  explicit Text(std::string_view text, Origin origin = 0) { append(text, origin); }

  [[nodiscard]] std::size_t size() const { return bytes.size(); }
  void append(std::string_view text, Origin origin = 0);
  void append(const Text& other, std::size_t begin = 0, std::size_t end = std::string::npos);
  [[nodiscard]] Text part(std::size_t begin, std::size_t end = std::string::npos) const;
  /// Like std::string's, but in linear time.
  [[nodiscard]] std::size_t find(std::string_view wanted, std::size_t from = 0) const;
  /// Where each character starts, and then the size.
  [[nodiscard]] std::vector<std::size_t> character_starts() const;
};

/// Python's `str.isspace`.
[[nodiscard]] bool is_space(char32_t code);
/// Takes any of `characters` off the chosen ends, or white space if that is null.
[[nodiscard]] std::string_view stripped(std::string_view text, bool left, bool right,
                                        const std::string* characters = nullptr);

}  // namespace kiln::jinja
