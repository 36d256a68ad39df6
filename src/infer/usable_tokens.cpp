#include "infer/usable_tokens.h"
#include "core/numeric.h"

namespace kiln {
namespace {

/// By the table of well-formed sequences in RFC 3629, as far as the grammars do not follow it.
bool may_follow(uint8_t last, uint8_t next) {
  if (next == 0xc0 || next == 0xc1 || next > 0xf4) return false;
  if (last == 0xe0 || last == 0xed) return (next >= 0xa0) == (last == 0xe0);
  if (last == 0xf0 || last == 0xf4) return (next >= 0x90) == (last == 0xf0);
  return true;
}

bool is_usable(uint8_t last, const std::string& bytes, bool allows_controls) {
  for (const uint8_t byte : bytes) {
    if (!may_follow(last, byte) || (byte < ' ' && byte != '\n' && !allows_controls)) return false;
    last = byte;
  }
  return true;
}

}  // namespace

UsableTokens::UsableTokens(const std::vector<std::string>& token_bytes, bool allows_controls) {
  for (const std::string& bytes : token_bytes)
    last_bytes_.push_back(bytes.empty() ? 0 : bytes.back());
  for (const uint8_t last : {0, 0xe0, 0xed, 0xf0, 0xf4}) {
    std::vector<int32_t>& mask = by_last_byte_[last];
    mask.resize(ceil_div(std::ssize(token_bytes), 32));
    for (std::size_t id = 0; id < token_bytes.size(); ++id) {
      if (is_usable(last, token_bytes[id], allows_controls))
        mask[id / 32] |= static_cast<int32_t>(1U << id % 32);
    }
  }
}

const std::vector<int32_t>& UsableTokens::after(int32_t id) const {
  const auto found = by_last_byte_.find(last_bytes_.at(id));
  return found == by_last_byte_.end() ? at_start() : found->second;
}

}  // namespace kiln
