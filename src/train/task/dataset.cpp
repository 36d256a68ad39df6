#include "train/task/dataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/file_kind.h"
#include "data/holdout.h"
#include "data/paths.h"
#include "system/log.h"
#include "train/plan/step_settings.h"
#include "train/task/source_files.h"

namespace kiln {
namespace {

std::string identity_of(const TokenStream& stream) {
  return fmt::format("{} tokens with the checksum {:08x}", stream.size(), stream.fingerprint());
}

/// A resumed run keeps the tokenizer in its checkpoint. Shards that name no tokenizer, for a fresh
/// model with GPT-2's vocabulary, are taken to hold GPT-2's tokens, even if the validation data is
/// text.
Tokenizer choose_tokenizer(TextSettings text, ModelSource& model,
                           const std::optional<RunDirectory::Resumed>& resumed, bool data_is_shards,
                           const TokenizerNeed& need) {
  if (resumed && text.tokenizer.empty()) {
    const std::optional<Tokenizer> saved = Tokenizer::saved_in(resumed->folder);
    model.set_default_vocab(resumed->snapshot.config().vocab);
    if (saved && (saved->can_encode() || need.use != TokenizerUse::kEncoding)) return *saved;
  }
  if (text.tokenizer.empty() && data_is_shards && need.marked_shard.empty() && model.is_fresh() &&
      model.config().vocab == kGpt2Vocab)
    text.tokenizer = "gpt2";
  return text.tokenizer_for(model, need);
}

/// Gives a trained model a row for each token. A resumed run keeps the rows that it has.
void grow_embedding(ModelSource& model, const Tokenizer& tokenizer,
                    const std::optional<RunDirectory::Resumed>& resumed) {
  const int64_t before = model.config().vocab;
  const int64_t after =
      std::min(tokenizer.vocab(), resumed ? resumed->snapshot.config().vocab : INT64_MAX);
  if (model.is_fresh() || after <= before) return;
  model.grow_vocab(after);
  notice_once(
      fmt::format("the tokenizer has {} tokens and the model {}, so its embedding grows; each new "
                  "row starts as the mean of the others",
                  after, before));
}

/// Shortens the rows for a small data set. A few notes would otherwise fill only a row or two, and
/// every step would see all of them.
int64_t seq_for_fine_tuning(int64_t seq, int64_t tokens) {
  constexpr int64_t kShortest = 64;
  constexpr int64_t kEnoughRows = 64;
  while (seq >= 2 * kShortest && tokens < kEnoughRows * seq) seq /= 2;
  return seq;
}

/// By default 5% of a source is held out, up to 2²⁰ tokens. Two tokens make one prediction.
int64_t held_out_tokens(int64_t tokens, const TrainSettings& settings) {
  if (tokens <= 2) return 0;
  if (settings.val.empty()) return std::clamp<int64_t>(tokens / 20, 2, 1 << 20);
  const double fraction = held_out_fraction(settings).value_or(0);
  if (fraction == 0) return 0;
  return std::max<int64_t>(std::llround(fraction * static_cast<double>(tokens)), 2);
}

void require_a_row(const std::string& name, int64_t tokens, int64_t held_out, int64_t seq) {
  if (tokens - held_out > seq) return;
  reject("--data {} has {} tokens; one row of --seq {} needs {}, and {} more are held out", name,
         tokens, seq, seq + 1, held_out);
}

/// Cuts a source into parts, each of which can give about a row of the `tokens` to validate on.
std::vector<TokenStream> parts_for_validation(const TokenStream& stream, int64_t tokens,
                                              int64_t seq, DataRules rules) {
  constexpr int64_t kMostParts = 16;
  return parts_of(stream, rules.by_source ? std::clamp<int64_t>(tokens / seq, 1, kMostParts) : 1);
}

/// Takes each source's tokens from the stream of all their files.
std::vector<TokenStream> streams_of(const std::vector<DataSource>& sources,
                                    const TokenStream& all) {
  const std::vector<int64_t> sizes = all.file_sizes();
  std::vector<TokenStream> streams;
  auto size = sizes.begin();
  int64_t start = 0;
  for (const DataSource& source : sources) {
    const int64_t count = std::accumulate(size, size + std::ssize(source.files), int64_t{0});
    streams.push_back(all.slice(start, count));
    size += std::ssize(source.files);
    start += count;
  }
  return streams;
}

/// Fills in the training data, and the validation sources unless --val names files.
void split_data(const TokenStream& all, const std::vector<DataSource>& sources,
                const TrainSettings& settings, DataRules rules, Dataset& data) {
  const bool is_weighted = !settings.weights.empty();
  const std::vector<TokenStream> streams = streams_of(sources, all);
  std::vector<TokenStream> trained;
  std::vector<std::string> shares;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const int64_t size = streams[i].size();
    const int64_t count = held_out_tokens(size, settings);
    const Holdout split = hold_out(parts_for_validation(streams[i], count, data.seq, rules), count);
    const double weight = is_weighted ? settings.weights[i] : static_cast<double>(size);
    if (count > 0) data.validation_sources.push_back({sources[i].name, split.held_out, weight});
    if (weight == 0) continue;
    trained.push_back(split.train);
    if (!is_weighted) continue;
    require_a_row(sources[i].name, size, count, data.seq);
    data.mixture.push_back({split.train, weight});
    shares.push_back(fmt::format("{} for {}", weight, split.train.size()));
  }
  data.train = TokenStream::join(trained);
  data.identity = identity_of(data.train);
  if (is_weighted) {
    data.identity += fmt::format(", with --weights of {} of them", fmt::join(shares, " and "));
  } else {
    require_a_row(settings.data[0], all.size(), all.size() - data.train.size(), data.seq);
    data.mixture = {{data.train}};
  }
}

void add_validation(const TokenStream& all, const std::vector<DataSource>& sources, DataRules rules,
                    Dataset& data) {
  const std::vector<TokenStream> streams = streams_of(sources, all);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const int64_t size = streams[i].size();
    if (size < 2) continue;
    data.validation_sources.push_back({sources[i].name,
                                       parts_for_validation(streams[i], size, data.seq, rules),
                                       static_cast<double>(size)});
  }
  if (!data.validation_sources.empty()) return;
  if (sources.empty())
    reject("--data has too few tokens to hold any out; give --val FILE or --val none");
  reject("--val {} has {} tokens; expected at least 2", sources[0].name, streams[0].size());
}

void add_examples(const TrainSettings& settings, const SourceFiles& sources, ModelSource& model,
                  const std::optional<RunDirectory::Resumed>& resumed, const TextOptions& reading,
                  Dataset& data) {
  check_mask_for_examples(settings.document_mask);
  const ExampleSets& examples = data.examples.emplace(
      open_example_sets(settings, sources, data.tokenizer, model.config(), reading));
  const Tokenizer& for_chats = examples.train.tokenizer;
  if (resumed && std::ranges::max(examples.train.ids) >= resumed->snapshot.config().vocab) {
    reject(
        "cannot resume from {}: its data now reads as chats, with tokens that its model lacks. If "
        "the run trained on a field of text, --text-field NAME goes on with that; to train on the "
        "chats, start a new run with this checkpoint as --model",
        resumed->folder.string());
  }
  data.gets_template =
      data.tokenizer.chat_templates().empty() && !for_chats.chat_templates().empty();
  if (model.is_fresh()) model.grow_vocab(for_chats.vocab());
  grow_embedding(model, for_chats, resumed);
  data.tokenizer = for_chats;
  data.seq = examples.seq;
  data.validates_on_train = examples.validates_on_train;
  data.identity = identity_of(examples.train);
}

void add_text(const TrainSettings& settings, const SourceFiles& sources, const ModelSource& model,
              const TextOptions& reading, Dataset& data) {
  reject_example_settings(settings.examples);
  const auto open = [&](const std::vector<DataSource>& some) {
    return TokenStream(files_of(some), data.tokenizer, model.config().vocab, reading);
  };
  const TokenStream all = open(sources.data);
  data.seq = resolve_seq(settings.seq, model.config());
  if (!settings.seq && !model.is_fresh()) data.seq = seq_for_fine_tuning(data.seq, all.size());
  split_data(all, sources.data, settings, reading.rules, data);
  if (held_out_fraction(settings) == 0.0) return;
  data.validates_on_train = sources.val_is_data;
  add_validation(open(sources.val), sources.val, reading.rules, data);
  limit_validation(data, INT64_MAX);
}

void check_weights(const TrainSettings& settings, DataRules rules) {
  const std::vector<double>& weights = settings.weights;
  if (weights.empty()) return;
  if (!rules.by_source) reject("--weights: the run that is resumed began without them");
  if (weights.size() != settings.data.size()) {
    reject(
        "--weights has {} value(s), and --data has {}; give one for each, and put globs in quotes",
        weights.size(), settings.data.size());
  }
  if (*std::max_element(weights.begin(), weights.end()) == 0) reject("--weights are all 0");
}

}  // namespace

Dataset open_dataset(const TrainSettings& settings, ModelSource& model,
                     const std::optional<RunDirectory::Resumed>& resumed) {
  TextOptions reading = settings.text.reading;
  if (resumed) reading.rules = resumed->settings.data_rules;
  check_weights(settings, reading.rules);
  const SourceFiles sources = find_sources(settings, reading.rules);
  const std::vector<Path> files = files_of(sources.data);
  const std::vector<Path> val_files = files_of(sources.val);
  const bool data_is_shards = std::all_of(files.begin(), files.end(), is_shard);
  const bool has_text_questions =
      !settings.hellaswag.empty() && !is_tokenized_hellaswag(settings.hellaswag);
  TokenizerNeed need = use_for(flattened({files, val_files}),
                               has_text_questions ? TokenizerUse::kEncoding : TokenizerUse::kIds);
  need.may_be_foreign = resumed || !settings.lora.rank || settings.lora.train_embeddings;
  Dataset data;
  data.tokenizer = choose_tokenizer(settings.text, model, resumed, data_is_shards, need);
  data.first_new_token = model.config().vocab;
  grow_embedding(model, data.tokenizer, resumed);
  if (holds_examples(flattened({files, val_files}), reading, settings.examples)) {
    add_examples(settings, sources, model, resumed, reading, data);
  } else {
    add_text(settings, sources, model, reading, data);
    data.is_verbatim = std::ranges::all_of(files, [&](const Path& file) {
      return is_shard(file) ||
             (data.tokenizer.is_bytes() && format_by_name(file, DataRules()) == TextFormat::kPlain);
    });
  }
  if (!settings.hellaswag.empty())
    data.hellaswag = read_hellaswag(settings.hellaswag, data.tokenizer, model.config());

  // Only samples and checkpoints need the tokens' text, so a download waits until the data is known
  // to be good.
  if (need.use == TokenizerUse::kIds) {
    need.use = TokenizerUse::kDecoding;
    data.tokenizer = choose_tokenizer(settings.text, model, resumed, data_is_shards, need);
  }
  return data;
}

std::string validation_identity(const Dataset& data) {
  if (!data.examples) return identity_of(data.validation);
  return identity_of(data.examples->validation) +
         (data.scored ? fmt::format(", scored by {}", fmt::join(data.scored->settings.rewards, " "))
                      : "");
}

void require_same_data(const Dataset& data, const distributed::ProcessGroup& group) {
  if (group.ranks() == 1) return;
  group.require_same({{"the data", data.identity},
                      {"the validation data", validation_identity(data)},
                      {"--hellaswag", identity_of(data.hellaswag)},
                      {"the tokenizer", data.tokenizer.is_bytes() ? "bytes" : "another"}});
}

int64_t limit_validation(Dataset& data, int64_t targets) {
  if (data.examples) {
    limit_validation(*data.examples, targets);
    return targets;
  }
  std::vector<ValidationSource>& sources = data.validation_sources;
  // The smallest source chooses first, so that what it cannot use goes to the others.
  std::vector<std::pair<int64_t, std::size_t>> by_size(sources.size());
  for (std::size_t i = 0; i < sources.size(); ++i) by_size[i] = {total_size(sources[i].parts), i};
  std::sort(by_size.begin(), by_size.end());
  std::vector<TokenStream> chosen(sources.size());
  int64_t waiting = std::ssize(sources);
  int64_t scored = 0;
  for (const auto& [size, i] : by_size) {
    const int64_t share = std::clamp<int64_t>((targets - scored) / waiting--, 1, size - 1);
    chosen[i] = sources[i].tokens = openings_of(sources[i].parts, share + 1);
    scored += share;
  }
  data.validation = TokenStream::join(chosen);
  return scored;
}

}  // namespace kiln
