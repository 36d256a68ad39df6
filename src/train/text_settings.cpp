#include "train/text_settings.h"

#include <algorithm>

#include "core/check.h"
#include "system/log.h"

namespace kiln {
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

std::optional<Tokenizer> gpt2_if_available(std::string_view fallback) {
  try {
    return from_hub("gpt2", HubRepo::Effort::kOneTry);
  } catch (const Error& error) {
    notice_once(fmt::format("{}; {}", error.what(), fallback));
    return std::nullopt;
  }
}

Tokenizer gpt2(TokenizerUse use) {
  if (use == TokenizerUse::kEncoding) return from_hub("gpt2", HubRepo::Effort::kPatient);
  const Tokenizer ids(kGpt2Vocab);
  return use == TokenizerUse::kIds ? ids
                                   : gpt2_if_available("going on with ids alone").value_or(ids);
}

Tokenizer suited_to(ModelSource& model, TokenizerUse use) {
  if (model.is_fresh() && use == TokenizerUse::kEncoding) {
    Tokenizer bytes = Tokenizer::bytes();
    model.set_default_vocab(bytes.vocab());
    if (model.config().vocab != kGpt2Vocab) return bytes;
    return gpt2_if_available("the text is read as bytes instead").value_or(bytes);
  }
  const int64_t vocab = model.config().vocab;
  const std::optional<Tokenizer> own = use == TokenizerUse::kIds ? std::nullopt : model.tokenizer();
  if (own && (own->can_encode() || use != TokenizerUse::kEncoding)) return *own;
  // Some models count the padding in their vocabulary.
  if (vocab == kGpt2Vocab || vocab == round_up(kGpt2Vocab, 128)) return gpt2(use);
  // llm.c's model files hold no tokenizer, so a model of bytes is known only by its vocabulary.
  if (Tokenizer bytes = Tokenizer::bytes(); vocab == bytes.vocab()) return bytes;
  return Tokenizer(vocab);
}

}  // namespace

TokenizerUse use_for(const std::vector<Path>& files, TokenizerUse otherwise) {
  return std::all_of(files.begin(), files.end(), is_shard) ? otherwise : TokenizerUse::kEncoding;
}

Tokenizer TextSettings::named_tokenizer(TokenizerUse use) const {
  if (tokenizer == "bytes") return Tokenizer::bytes();
  if (tokenizer == "gpt2") return gpt2(use);
  return std::filesystem::exists(tokenizer) ? Tokenizer::read(tokenizer)
                                            : from_hub(tokenizer, HubRepo::Effort::kPatient);
}

Tokenizer TextSettings::tokenizer_for(ModelSource& model, TokenizerUse use) const {
  if (tokenizer.empty()) return suited_to(model, use);
  Tokenizer named = named_tokenizer(use);
  model.set_default_vocab(named.vocab());
  return named;
}

}  // namespace kiln
