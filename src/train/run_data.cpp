#include "train/run_data.h"

#include <algorithm>

#include "data/paths.h"
#include "train/step_size.h"

namespace kiln {
namespace {

std::string identity_of(const TokenStream& stream) {
  return fmt::format("{} tokens with the checksum {:08x}", stream.size(), stream.fingerprint());
}

/// A resumed run keeps the tokenizer in its checkpoint. Token shards for a fresh model with GPT-2's
/// vocabulary are taken to hold GPT-2's tokens, even if the validation data is text.
Tokenizer choose_tokenizer(TextSettings text, ModelSource& model,
                           const std::optional<RunDirectory::Resumed>& resumed, bool data_is_shards,
                           TokenizerUse use) {
  if (resumed && text.tokenizer.empty()) {
    const std::optional<Tokenizer> saved = Tokenizer::saved_in(resumed->folder);
    model.set_default_vocab(resumed->snapshot.config.vocab);
    if (saved && (saved->can_encode() || use != TokenizerUse::kEncoding)) return *saved;
  }
  if (text.tokenizer.empty() && data_is_shards && model.is_fresh() &&
      model.config().vocab == kGpt2Vocab)
    text.tokenizer = "gpt2";
  return text.tokenizer_for(model, use);
}

/// Shortens the rows for a small data set. A few notes would otherwise fill only a row or two, and
/// every step would see all of them.
int64_t seq_for_fine_tuning(int64_t seq, int64_t tokens) {
  constexpr int64_t kShortest = 64;
  constexpr int64_t kEnoughRows = 64;
  while (seq >= 2 * kShortest && tokens < kEnoughRows * seq) seq /= 2;
  return seq;
}

/// Without validation files, the last 5% of the data is held out, up to 2²⁰ tokens.
int64_t held_out_tokens(int64_t tokens) { return std::clamp<int64_t>(tokens / 20, 2, 1 << 20); }

}  // namespace

RunData open_run_data(const TrainSettings& settings, ModelSource& model,
                      const std::optional<RunDirectory::Resumed>& resumed) {
  const std::vector<Path> files = expand_paths(settings.data, "--data");
  const std::vector<Path> val_files = expand_paths(settings.val, "--val");
  const bool data_is_shards = use_for(files, TokenizerUse::kIds) == TokenizerUse::kIds;
  const bool has_text_questions =
      !settings.hellaswag.empty() && !is_tokenized_hellaswag(settings.hellaswag);
  const TokenizerUse use = has_text_questions || !data_is_shards
                               ? TokenizerUse::kEncoding
                               : use_for(val_files, TokenizerUse::kIds);
  RunData data;
  data.tokenizer = choose_tokenizer(settings.text, model, resumed, data_is_shards, use);
  const auto open = [&](const std::vector<Path>& paths) {
    return TokenStream(paths, data.tokenizer, model.config().vocab, settings.text.reading);
  };

  const TokenStream all = open(files);
  data.seq = resolve_seq(settings.seq, model.config());
  if (!settings.seq && !model.is_fresh()) data.seq = seq_for_fine_tuning(data.seq, all.size());
  const int64_t held_out = val_files.empty() ? held_out_tokens(all.size()) : 0;
  const int64_t kept = all.size() - held_out;
  if (kept <= data.seq) {
    reject("--data {} has {} tokens; one row of --seq {} needs {}, and {} more are held out",
           settings.data[0], all.size(), data.seq, data.seq + 1, held_out);
  }
  data.train = all.slice(0, kept);
  data.validation = val_files.empty() ? all.slice(kept, held_out) : open(val_files);
  if (data.validation.size() < 2)
    reject("--val {} has {} tokens; expected at least 2", settings.val[0], data.validation.size());
  if (!settings.hellaswag.empty())
    data.hellaswag = read_hellaswag(settings.hellaswag, data.tokenizer, model.config());

  // Only samples and checkpoints need the tokens' text, so a download waits until the data is known
  // to be good.
  if (use == TokenizerUse::kIds) {
    data.tokenizer =
        choose_tokenizer(settings.text, model, resumed, data_is_shards, TokenizerUse::kDecoding);
  }
  data.identity = identity_of(data.train);
  return data;
}

void require_same_data(const RunData& data, const distributed::ProcessGroup& group) {
  if (group.ranks() == 1) return;
  group.require_same({{"the data", data.identity},
                      {"the validation data", identity_of(data.validation)},
                      {"--hellaswag", identity_of(data.hellaswag)},
                      {"the tokenizer", data.tokenizer.is_bytes() ? "bytes" : "another"}});
}

int64_t limit_validation(RunData& data, int64_t targets) {
  data.validation = data.validation.slice(0, std::min(data.validation.size(), targets + 1));
  return data.validation.size() - 1;
}

}  // namespace kiln
