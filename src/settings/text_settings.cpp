#include "settings/text_settings.h"

#include <algorithm>

#include "core/check.h"
#include "data/shard_tokenizer.h"
#include "formats/gguf/file.h"
#include "system/log.h"

namespace kiln {
namespace {

Tokenizer from_hub(const std::string& name) {
  const std::optional<HubRepo> hub = HubRepo::named(name);
  if (!hub)
    reject("--tokenizer {}: expected gpt2, bytes, a hub id, or a file or folder that exists", name);
  const std::optional<Path> folder = hub->find_tokenizer();
  if (!folder) reject("--tokenizer {}: the hub has no tokenizer for it", name);
  return Tokenizer::read(*folder);
}

Tokenizer gpt2(TokenizerUse use) {
  if (use == TokenizerUse::kIds) return Tokenizer(kGpt2Vocab);
  try {
    return from_hub("gpt2");
  } catch (const Error& error) {
    if (use == TokenizerUse::kDecoding && hub_is_offline()) {
      notice_once(fmt::format("{}; GPT-2's tokens are shown as ids", error.what()));
      return Tokenizer(kGpt2Vocab);
    }
    throw_for(
        status_for(error),
        fmt::format("{}. That is GPT-2's tokenizer; --tokenizer can name a copy of it or, for "
                    "a new model, another one such as bytes",
                    error.what()));
  }
}

/// Some models count the padding in their vocabulary.
bool has_gpt2_vocab(const ModelSource& model) {
  return model.config().vocab == kGpt2Vocab || model.config().vocab == round_up(kGpt2Vocab, 128);
}

Tokenizer suited_to(ModelSource& model, TokenizerUse use) {
  if (model.is_fresh() && use == TokenizerUse::kEncoding) {
    Tokenizer bytes = Tokenizer::bytes();
    model.set_default_vocab(bytes.vocab());
    if (model.config().vocab != kGpt2Vocab && !model.is_k_preset()) return bytes;
    Tokenizer chosen = gpt2(use);
    model.set_default_vocab(chosen.vocab());
    return chosen;
  }
  const int64_t vocab = model.config().vocab;
  const std::optional<Tokenizer> own = use == TokenizerUse::kIds ? std::nullopt : model.tokenizer();
  if (own && (own->can_encode() || use != TokenizerUse::kEncoding)) return *own;
  if (has_gpt2_vocab(model)) return gpt2(use);
  // llm.c's model files hold no tokenizer, so a model of bytes is known only by its vocabulary.
  if (Tokenizer bytes = Tokenizer::bytes(); vocab == bytes.vocab()) return bytes;
  return Tokenizer(vocab);
}

/// Nothing if the model brings a tokenizer, or stands for GPT-2's by its vocabulary.
std::optional<Tokenizer> from_shard(const Path& shard, const ModelSource& model) {
  if (!model.is_fresh() && (has_gpt2_vocab(model) || model.tokenizer())) return std::nullopt;
  const TokenizerMark mark = tokenizer_mark_of(MappedFile(shard)).value_or(TokenizerMark());
  std::optional<Tokenizer> saved = tokenizer_beside(shard, mark);
  if (saved) return saved;
  // GPT-2's is checked against the mark when the shard is opened.
  if (mark.vocab == kGpt2Vocab) return gpt2(TokenizerUse::kDecoding);
  reject(
      "{} was made with the tokenizer {} ({} tokens), whose copy in .kiln-tokenizers is no longer "
      "beside it; give it with --tokenizer",
      shard.string(), mark.name, mark.vocab);
}

/// Whether `other` gives the ids of `own` the same text. It may add tokens, and rename special
/// ones.
bool keeps_words_of(const Tokenizer& own, const Tokenizer& other) {
  if (!own.has_token_bytes() || !other.has_token_bytes()) return true;
  const Vocabulary& known = own.vocabulary();
  for (int64_t id = 0; id < std::min(own.vocab(), other.vocab()); ++id) {
    const std::string& text = known.token_bytes[id];
    const bool is_word = !text.empty() && !(own.can_encode() && known.special[id]);
    if (is_word && text != other.vocabulary().token_bytes[id]) return false;
  }
  return true;
}

void check_against_own(const Tokenizer& tokenizer, const std::string& name,
                       const ModelSource& model, const TokenizerNeed& need) {
  if (model.is_fresh()) return;
  std::optional<Tokenizer> own;
  try {
    own = model.tokenizer();
  } catch (const InputError& error) {
    // A tokenizer that kiln cannot read is a good reason to name another.
    notice_once(fmt::format("--tokenizer {} cannot be compared with the model's own: {}", name,
                            error.what()));
  }
  if (!own || keeps_words_of(*own, tokenizer)) return;
  const std::string difference = fmt::format(
      "--tokenizer {} gives other ids than the model's own, so they do not mean what it has "
      "learned",
      name);
  if (!need.may_be_foreign) {
    reject(
        "{}. Leave the flag out, or first train the model on them, in full or with "
        "--train-embeddings",
        difference);
  }
  notice_once(difference + "; this run must teach it");
}

}  // namespace

TokenizerNeed use_for(const std::vector<Path>& files, TokenizerUse otherwise) {
  TokenizerNeed need(otherwise);
  for (const Path& file : files) {
    if (!is_shard(file)) {
      need.use = TokenizerUse::kEncoding;
    } else if (need.marked_shard.empty() && tokenizer_mark_of(MappedFile(file))) {
      need.marked_shard = file;
    }
  }
  // A shard's mark can only be checked against the tokens' text.
  if (!need.marked_shard.empty()) need.use = std::max(need.use, TokenizerUse::kDecoding);
  return need;
}

SettingsTable table_of(TextSettings& settings) {
  using enum Setting::Scope;
  static constexpr std::array<std::string_view, 5> kFormatNames{"auto", "text", "jsonl", "csv",
                                                                "tsv"};
  static constexpr std::array<std::string_view, 3> kBareIdNames{"auto", "uint16", "uint32"};
  std::string tokenizer_help = "gpt2, bytes, a hub id, or a tokenizer's file or folder";
  if (settings.tokenizer.empty())
    tokenizer_help += ". Default: the model's own, or else by its vocabulary";
  SettingsTable table{
      Setting::choice("--format", settings.reading.format, kFormatNames)
          .says("Of text files. auto goes by the name, and then by the first line"),
      Setting::repeated("--text-field", settings.reading.fields)
          .says("The field or column with the text; given again, they are joined. Default: text"),
      Setting::toggle("--skip-bad-records", settings.reading.skip_bad_records)
          .says("Count and leave out bad records, instead of stopping at one"),
      Setting::toggle("--literal-quotes", settings.reading.literal_quotes)
          .says("In CSV and TSV, quotation marks do not enclose cells"),
      Setting::toggle("--raw", settings.reading.raw)
          .says("Keep plain text's bytes: any encoding, CRLF and byte-order marks"),
      Setting::toggle("--special-tokens", settings.reading.special_tokens)
          .says("Read <|endoftext|> and the like as tokens, even within a line"),
      Setting::toggle("--no-special-tokens", settings.reading.no_special_tokens)
          .says("Read <|endoftext|> and the like as plain characters"),
      Setting::text("--tokenizer", settings.tokenizer).with(kPath).says(tokenizer_help),
      Setting::choice("--bin-dtype", settings.reading.bare_id_type, kBareIdNames)
          .says("Of the ids in a .bin with no header. auto is uint16, if they seem so"),
      Setting::number("--text-memory", settings.reading.memory_mib, {0, 1 << 30})
          .with(kProcess)
          .says("MiB. Text whose tokens need more is cached on disk"),
  };
  for (Setting& row : table) row.on_resume = Setting::OnResume::kReadsData;
  return under_heading("Reading the data", table);
}

Tokenizer TextSettings::named_tokenizer(TokenizerUse use) const {
  if (tokenizer == "bytes") return Tokenizer::bytes();
  if (tokenizer == "gpt2") return gpt2(use);
  if (std::filesystem::is_regular_file(tokenizer) && gguf::is_gguf(MappedFile(tokenizer)))
    gguf::reject_as_input(tokenizer);
  return std::filesystem::exists(tokenizer) ? Tokenizer::read(tokenizer) : from_hub(tokenizer);
}

Tokenizer TextSettings::tokenizer_for(ModelSource& model, const TokenizerNeed& need) const {
  std::optional<Tokenizer> chosen;
  if (!tokenizer.empty()) {
    chosen = named_tokenizer(need.use);
    check_against_own(*chosen, tokenizer, model, need);
  } else if (!need.marked_shard.empty()) {
    chosen = from_shard(need.marked_shard, model);
  }
  if (chosen) model.set_default_vocab(chosen->vocab());
  const Tokenizer found = chosen ? *chosen : suited_to(model, need.use);
  return need.use == TokenizerUse::kIds ? found : model.with_own_sampling(found);
}

}  // namespace kiln
