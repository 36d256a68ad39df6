#pragma once

#include <vector>

#include "data/options.h"
#include "data/token_store.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// The tokens of several files, end to end.
struct EncodedText {
  std::shared_ptr<const TokenStore> tokens;
  std::vector<int64_t> counts;  ///< How many of them each file has.
};

/// Encodes the files into memory or, once they outgrow `options.memory_mib`, into shards in the
/// user's cache folder. Those are used again as long as the files, the tokenizer and the options
/// stay the same. Either way, the result no longer depends on the files.
[[nodiscard]] EncodedText encode_or_reuse(const std::vector<Path>& files,
                                          const Tokenizer& tokenizer, const TextOptions& options);

}  // namespace kiln
