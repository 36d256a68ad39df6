#pragma once

// Chooses validation tokens from all over a stream, so that a folder of prose and code is not
// judged by its last file alone.

#include "data/token_stream.h"

namespace kiln {

/// Cuts a stream between its files, into at most `most` parts of about equal size.
[[nodiscard]] std::vector<TokenStream> parts_of(const TokenStream& stream, int64_t most);

struct Holdout {
  TokenStream train;
  std::vector<TokenStream> held_out;  ///< The end of each part.
};

/// Holds out `count` tokens in all. Each part gives its last ones, in proportion to its size.
[[nodiscard]] Holdout hold_out(const std::vector<TokenStream>& parts, int64_t count);

/// Joins the openings of the parts, each in proportion to its size, into at most `count` tokens.
[[nodiscard]] TokenStream openings_of(const std::vector<TokenStream>& parts, int64_t count);

/// Up to four million ids, in stretches from all over the stream.
[[nodiscard]] std::vector<int32_t> sample_of(const TokenStream& stream);

[[nodiscard]] int64_t total_size(const std::vector<TokenStream>& streams);

}  // namespace kiln
