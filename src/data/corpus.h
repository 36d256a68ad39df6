#pragma once

#include <span>
#include <vector>

#include "data/text.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// Gets tokens in order, a piece at a time, with the name of their file.
using TokenSink = std::function<void(std::span<const int32_t>, const std::string&)>;

/// Encodes text and JSON Lines on all threads, in memory that does not grow with the input. Each
/// file, or each JSON line, is a document, with end-of-text before it. Empty ones are left out. If
/// it takes long, progress goes to stderr.
void encode_files(const std::vector<Path>& files, const Tokenizer& tokenizer,
                  const TextOptions& options, const TokenSink& sink);

}  // namespace kiln
