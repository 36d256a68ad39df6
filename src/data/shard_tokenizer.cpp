#include "data/shard_tokenizer.h"

#include "core/check.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

uint32_t checksum_of(const Tokenizer& tokenizer, int64_t ids) {
  uint32_t checksum = 0;
  for (int32_t id = 0; id < ids; ++id) {
    const std::string text = tokenizer.decode(std::array{id});
    checksum =
        crc32_of(text, crc32_of(bytes_of_value(static_cast<uint32_t>(text.size())), checksum));
  }
  return checksum;
}

Path copy_folder(const Path& shard, const TokenizerMark& mark) {
  return shard.parent_path() / ".kiln-tokenizers" / fmt::format("{:08x}", mark.checksum);
}

}  // namespace

TokenizerMark mark_of(const Tokenizer& tokenizer, const std::string& name) {
  return {tokenizer.vocab(), checksum_of(tokenizer, tokenizer.vocab()), name};
}

bool matches(const Tokenizer& tokenizer, const TokenizerMark& mark) {
  return tokenizer.has_token_bytes() && tokenizer.vocab() >= mark.vocab &&
         checksum_of(tokenizer, mark.vocab) == mark.checksum;
}

void check_copy_beside(const Path& shard, const Tokenizer& tokenizer, const TokenizerMark& mark) {
  const std::optional<Tokenizer> saved = Tokenizer::saved_in(copy_folder(shard, mark));
  if (!saved ||
      (saved->gives_same_ids(tokenizer) && saved->stop_tokens() == tokenizer.stop_tokens() &&
       saved->chat_templates() == tokenizer.chat_templates()))
    return;
  reject(
      "--out {}: shards in that folder were made with a tokenizer that has the same tokens as {}, "
      "but other rules, stop tokens or templates; choose another folder",
      shard.string(), mark.name);
}

void save_beside(const Path& shard, const Tokenizer& tokenizer, const TokenizerMark& mark) {
  const Path copy = copy_folder(shard, mark);
  if (tokenizer.is_bytes() || is_taken(copy)) return;  // The tokenizer of bytes is built in.
  try {
    write_folder(copy, [&](const Path& partial) { tokenizer.save(partial); });
  } catch (const Error&) {
    // Commands that write side by side into one folder all try to save the copy.
    if (!is_taken(copy)) throw;
  }
}

std::optional<Tokenizer> tokenizer_beside(const Path& shard, const TokenizerMark& mark) {
  if (Tokenizer bytes = Tokenizer::bytes(); matches(bytes, mark)) return bytes;
  for (const Path& path : {shard, fs::canonical(shard)}) {
    std::optional<Tokenizer> saved = Tokenizer::saved_in(copy_folder(path, mark));
    if (saved && matches(*saved, mark)) return saved;
  }
  return std::nullopt;
}

void check_tokenizer_of(const std::vector<Path>& shards, const Tokenizer& tokenizer,
                        DataRules rules) {
  std::optional<std::pair<Path, TokenizerMark>> checked;
  for (const Path& shard : shards) {
    const std::optional<TokenizerMark> mark = tokenizer_mark_of(MappedFile(shard));
    if (!mark || (checked && checked->second.checksum == mark->checksum)) continue;
    if (tokenizer.has_token_bytes() && !matches(tokenizer, *mark)) {
      reject(
          "{} was made with the tokenizer {} ({} tokens), and the one in use ({} tokens) gives its "
          "ids other text; tokenize the text again, or change --tokenizer or --model",
          shard.string(), mark->name, mark->vocab, tokenizer.vocab());
    }
    if (!tokenizer.has_token_bytes() && checked) {
      reject("{} was made with the tokenizer {}, and {} with another, {}", checked->first.string(),
             checked->second.name, shard.string(), mark->name);
    }
    if (!tokenizer.has_token_bytes() && mark->vocab != tokenizer.vocab() &&
        rules.refuses_ambiguity) {
      reject(
          "{} was made with the tokenizer {} ({} tokens), and the model has {} tokens and no "
          "tokenizer to compare it with; --tokenizer names the model's",
          shard.string(), mark->name, mark->vocab, tokenizer.vocab());
    }
    checked = {shard, *mark};
  }
}

}  // namespace kiln
