#pragma once

#include <string_view>

namespace kiln::serve {

/// The page may load nothing, call only this server, and stand in no other page's frame. Where a
/// browser has Trusted Types, no string can become HTML either.
inline constexpr const char* kChatPagePolicy =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src "
    "'self'; img-src data:; "
    "frame-ancestors 'none'; form-action 'none'; require-trusted-types-for 'script'";

/// A chat with one model, or with two side by side. It is the same for every server, and so needs
/// no key.
[[nodiscard]] std::string_view chat_page();

}  // namespace kiln::serve
