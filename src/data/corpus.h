#pragma once

#include <functional>
#include <span>
#include <vector>

#include "data/options.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// Gets the tokens in order, a piece at a time, with the index of their file. It returns false to
/// stop the encoding.
using TokenSink = std::function<bool(std::span<const int32_t> tokens, std::size_t file)>;

/// Encodes text and records on all threads, in memory that does not grow with the input. Each plain
/// file and each record is a document, between the tokenizer's `document_start` and `document_end`.
/// One that spells those itself gets no second. Empty ones are left out. Notices and progress go to
/// stderr, and the notices are returned too.
std::vector<std::string> encode_files(const std::vector<Path>& files, const Tokenizer& tokenizer,
                                      const TextOptions& options, const TokenSink& sink);

}  // namespace kiln
