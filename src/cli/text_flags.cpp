#include "cli/text_flags.h"

#include <algorithm>

#include "core/check.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

Tokenizer from_hub(const std::string& name, HubRepo::Effort effort) {
  const std::optional<HubRepo> hub = HubRepo::named(name, effort);
  if (!hub)
    reject("--tokenizer {}: expected gpt2, bytes, a hub id, or a file or folder that exists", name);
  const std::optional<Tokenizer> tokenizer = hub->tokenizer();
  if (!tokenizer)
    reject("the tokenizer {} is not in the Hugging Face cache, and {}", name,
           hub_is_offline() ? "HF_HUB_OFFLINE is set" : "the hub has none");
  return *tokenizer;
}

std::optional<Tokenizer> gpt2_if_at_hand(std::string_view otherwise) {
  try {
    return from_hub("gpt2", HubRepo::Effort::kOneTry);
  } catch (const Error& error) {
    notice_once(fmt::format("{}; {}", error.what(), otherwise));
    return std::nullopt;
  }
}

Tokenizer gpt2(TokenizerUse use) {
  if (use == TokenizerUse::kEncoding) return from_hub("gpt2", HubRepo::Effort::kPatient);
  const Tokenizer ids(kGpt2Vocab);
  return use == TokenizerUse::kIds ? ids : gpt2_if_at_hand("going on with ids alone").value_or(ids);
}

Tokenizer suited_to(ModelSource& model, TokenizerUse use) {
  if (model.is_fresh() && use == TokenizerUse::kEncoding) {
    Tokenizer bytes = Tokenizer::bytes();
    model.set_default_vocab(bytes.vocab());
    if (model.config().vocab != kGpt2Vocab) return bytes;
    return gpt2_if_at_hand("the text is read as bytes instead").value_or(bytes);
  }
  const int64_t vocab = model.config().vocab;
  const std::optional<Tokenizer> own = use == TokenizerUse::kIds ? std::nullopt : model.tokenizer();
  if (own && (own->can_encode() || use != TokenizerUse::kEncoding)) return *own;
  // Some models count the padding in their vocabulary.
  if (vocab == kGpt2Vocab || vocab == round_up(kGpt2Vocab, 128)) return gpt2(use);
  // llm.c's files have no room for a tokenizer, so this is all that is left of `bytes`.
  if (Tokenizer bytes = Tokenizer::bytes(); vocab == bytes.vocab()) return bytes;
  return Tokenizer(vocab);
}

}  // namespace

TokenizerUse use_for(const std::vector<Path>& files, TokenizerUse otherwise) {
  return std::all_of(files.begin(), files.end(), is_shard) ? otherwise : TokenizerUse::kEncoding;
}

void TextFlags::declare_tokenizer(Command& command) {
  command.text(
      "--tokenizer", tokenizer,
      std::string("gpt2, bytes, a hub id, or a tokenizer's file or folder") +
          (tokenizer.empty() ? ". Default: the model's own, or else by its vocabulary" : ""));
}

void TextFlags::declare(Command& command) {
  declare_tokenizer(command);
  command.choice("--format", format, {"auto", "text", "jsonl"},
                 "Of text files. auto goes by the name, and then by the first line");
  command.text("--text-field", reading.field, "The field of each JSON line that has the text");
  command.toggle("--raw", reading.raw,
                 "Keep plain text's bytes: any encoding, CRLF and byte-order marks");
  command.toggle("--special-tokens", reading.special_tokens,
                 "Read <|endoftext|> in the text as that token");
}

TextOptions TextFlags::options() const {
  TextOptions options = reading;
  if (format != "auto")
    options.format = format == "text" ? TextFormat::kPlain : TextFormat::kJsonLines;
  return options;
}

Tokenizer TextFlags::named_tokenizer(TokenizerUse use) const {
  if (tokenizer == "bytes") return Tokenizer::bytes();
  if (tokenizer == "gpt2") return gpt2(use);
  return std::filesystem::exists(tokenizer) ? Tokenizer::read(tokenizer)
                                            : from_hub(tokenizer, HubRepo::Effort::kPatient);
}

Tokenizer TextFlags::tokenizer_for(ModelSource& model, TokenizerUse use) const {
  if (tokenizer.empty()) return suited_to(model, use);
  Tokenizer named = named_tokenizer(use);
  model.set_default_vocab(named.vocab());
  return named;
}

}  // namespace kiln::cli
