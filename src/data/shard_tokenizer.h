#pragma once

// Shards remember their tokenizer: its checksum is in their header, and a copy of it is in a hidden
// folder beside them, where no glob for the shards finds it.

#include "data/shard.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

[[nodiscard]] TokenizerMark mark_of(const Tokenizer& tokenizer, const std::string& name);

/// Whether the tokenizer gives each of the mark's ids the same text. It may have more ids after
/// them.
[[nodiscard]] bool matches(const Tokenizer& tokenizer, const TokenizerMark& mark);

/// Rejects a shard's folder if its copy for this mark is of a tokenizer that has the same tokens,
/// but other stop tokens or templates. Other shards there may need that copy.
void check_copy_beside(const Path& shard, const Tokenizer& tokenizer, const TokenizerMark& mark);
/// Saves the copy for a shard that is about to be written, unless the folder has it.
void save_beside(const Path& shard, const Tokenizer& tokenizer, const TokenizerMark& mark);
/// The tokenizer that made a shard. Nothing if the shard was moved away from the copy.
[[nodiscard]] std::optional<Tokenizer> tokenizer_beside(const Path& shard,
                                                        const TokenizerMark& mark);

/// Rejects shards that another tokenizer has made, or that were not all made by the same one.
void check_tokenizer_of(const std::vector<Path>& shards, const Tokenizer& tokenizer,
                        DataRules rules);

}  // namespace kiln
