#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace kiln {

/// Masks, as TokenConstraint has them, for two rules that XGrammar leaves out. It lets a string
/// with a limit on its length have control characters, which JSON forbids. And it takes overlong
/// forms and surrogates for UTF-8, which the reader then sees as several characters.
class UsableTokens {
 public:
  /// Without `allows_controls`, the only control character is the line feed, which XGrammar does
  /// keep out of strings.
  UsableTokens(const std::vector<std::string>& token_bytes, bool allows_controls);

  [[nodiscard]] const std::vector<int32_t>& at_start() const { return by_last_byte_.at(0); }
  [[nodiscard]] const std::vector<int32_t>& after(int32_t id) const;

 private:
  std::vector<uint8_t> last_bytes_;
  /// 0 stands for all but the four bytes that limit the next one.
  std::map<uint8_t, std::vector<int32_t>> by_last_byte_;
};

}  // namespace kiln
