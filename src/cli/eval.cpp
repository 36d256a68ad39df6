#include <cmath>
#include <numbers>

#include "cli/eval.h"
#include "core/interval.h"
#include "data/paths.h"
#include "formats/stored_mask.h"
#include "infer/evaluate.h"
#include "infer/exact_match.h"
#include "infer/hellaswag.h"
#include "infer/loaded_model.h"
#include "system/json.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

struct Loss {
  Evaluation mean;
  int64_t bytes;  ///< Of the text that was scored.
};

/// Long windows go fewer at a time, so that they need no more memory than they must.
int64_t batch_for(const EvalFlags& flags, int64_t seq) {
  constexpr int64_t kEnoughTokens = 8192;
  return flags.batch.value_or(std::clamp<int64_t>(kEnoughTokens / seq, 1, 4));
}

Loss loss_on_text(const std::vector<Path>& files, const Tokenizer& tokenizer,
                  const ModelSource& model, const EvalFlags& flags) {
  reject_example_settings(flags.examples);
  const int64_t seq = resolve_seq(flags.seq, model.config());
  const TokenStream stream(files, tokenizer, model.config().vocab, flags.text.reading);
  if (stream.size() < 2)
    reject("--data {} has {} tokens; expected at least 2", flags.data[0], stream.size());
  std::optional<DocumentMask> mask;
  if (flags.document_mask == DocumentMaskChoice::kOn ||
      (flags.document_mask == DocumentMaskChoice::kAuto && has_document_mask(model.weights(0))))
    mask.emplace(tokenizer).check_against_chats(stream, tokenizer);
  const auto score = [&](Executor& executor, const Weights& weights) {
    return evaluate(executor, weights, stream, batch_for(flags, seq), seq, {}, mask);
  };
  return {with_loaded_model(flags.compute.open(), model, score), scored_bytes(stream, tokenizer)};
}

Loss loss_on_examples(const Examples& examples, const ModelSource& model, const EvalFlags& flags) {
  const ExampleCounts counts = examples.counts();
  const int64_t usual =
      std::clamp<int64_t>(counts.tokens, counts.longest, std::max<int64_t>(counts.longest, 1024));
  const int64_t seq = resolve_seq(flags.seq, model.config(), usual);
  const auto score = [&](Executor& executor, const Weights& weights) {
    return evaluate(executor, weights, examples, batch_for(flags, seq), seq);
  };
  return {with_loaded_model(flags.compute.open(), model, score), scored_bytes(examples)};
}

std::string describe_score(std::string_view name, const Score& score, bool json) {
  const Interval accuracy = interval_of_share(score.correct, score.questions);
  if (json) {
    return to_line({{"accuracy", score.accuracy()},
                    {"correct", score.correct},
                    {"examples", score.questions},
                    {"interval", {accuracy.low, accuracy.high}}});
  }
  return fmt::format("{}: {} of {}, accuracy {:.4f} (95% interval {:.4f} to {:.4f})", name,
                     score.correct, score.questions, score.accuracy(), accuracy.low, accuracy.high);
}

std::string measure_exact_match(const EvalFlags& flags) {
  if (flags.examples.train_on == TrainOn::kAll)
    reject("--exact-match compares answers, so it does not go with --train-on all");
  const std::vector<Path> files = expand_paths(flags.data, "--data");
  ModelSource model = flags.open();
  const ExampleOptions options = options_of_run(flags, model.own_folder(), files);
  if (!holds_examples(files, flags.text.reading, options))
    reject("--exact-match needs chats or pairs, and --data is text");
  const Examples examples = examples_in(
      files, flags.text.tokenizer_for(model, TokenizerUse::kEncoding), model, flags, options);
  return describe_score("Exact match",
                        score_exact_match(flags.compute.open_for_generation(), model, examples),
                        flags.compute.json);
}

std::string measure_loss(const EvalFlags& flags) {
  const std::vector<Path> files = expand_paths(flags.data, "--data");
  ModelSource model = flags.open();
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, use_for(files, TokenizerUse::kIds));
  const ExampleOptions options = options_of_run(flags, model.own_folder(), files);
  const auto [result, bytes] =
      holds_examples(files, flags.text.reading, options)
          ? loss_on_examples(examples_in(files, tokenizer, model, flags, options), model, flags)
          : loss_on_text(files, tokenizer, model, flags);
  if (!std::isfinite(result.loss)) fail("the loss is {}: {} overflows", result.loss, flags.model);
  const double perplexity = std::exp(result.loss);
  const double bits = result.loss * static_cast<double>(result.tokens) / std::numbers::ln2 /
                      static_cast<double>(bytes);
  if (flags.compute.json) {
    return to_line({{"loss", result.loss},
                    {"perplexity", perplexity},
                    {"tokens", result.tokens},
                    {"bits_per_byte", bytes > 0 ? Json(bits) : Json()}});
  }
  return fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens{}", result.loss, perplexity,
                     result.tokens, bytes > 0 ? fmt::format(", {:.4f} bits per byte", bits) : "");
}

std::string measure_choices(const EvalFlags& flags) {
  const std::string& file = flags.choices.empty() ? flags.hellaswag : flags.choices;
  ModelSource model = flags.open();
  const Tokenizer tokenizer = flags.text.tokenizer_for(
      model, is_tokenized_hellaswag(file) ? TokenizerUse::kIds : TokenizerUse::kEncoding);
  const std::vector<Question> questions = read_hellaswag(file, tokenizer, model.config());
  const Score score = with_loaded_model(flags.compute.open(), model,
                                        [&](Executor& executor, const Weights& weights) {
                                          return score_hellaswag(executor, weights, questions);
                                        });
  return describe_score(flags.choices.empty() ? "HellaSwag" : "Multiple choice", score,
                        flags.compute.json);
}

int run_eval(const EvalFlags& flags) {
  if (flags.data.empty() && flags.hellaswag.empty() && flags.choices.empty())
    reject("--data, --choices or --hellaswag is required (see --help)");
  if (flags.exact_match && flags.data.empty()) reject("--exact-match needs --data");
  if (flags.document_mask != DocumentMaskChoice::kAuto && flags.data.empty())
    reject("--document-mask needs --data");
  if (!flags.rewards.empty()) {
    if (flags.data.empty()) reject("--reward needs --data");
    evaluate_by_rewards(flags);
    return 0;
  }
  if (flags.max_tokens || !(flags.against + flags.out + flags.page).empty())
    reject("--max-tokens, --against, --out and --page need a --reward, such as exact");
  const auto on_data = flags.exact_match ? measure_exact_match : measure_loss;
  fmt::print("{}\n", flags.data.empty() ? measure_choices(flags) : on_data(flags));
  return 0;
}

}  // namespace

void add_eval(Command& program) {
  const auto flags = std::make_shared<EvalFlags>();
  const auto declared = std::make_shared<Command>(program);
  *declared =
      program.add({"eval", "Measure a model's loss, or how many questions it gets right",
                   "--model run --data more_chats.jsonl --reward exact --out answers.jsonl"},
                  [flags, declared] {
                    flags->given = declared->given(table_of(flags->examples));
                    return run_eval(*flags);
                  });
  Command& command = *declared;
  command.section(kDataHeading);
  flags->declare_model(command);
  command.texts("--data", flags->data, kDataHelp);
  command.text("--hellaswag", flags->hellaswag, "HellaSwag's JSON Lines, or llm.c's file of it");
  command.text("--choices", flags->choices,
               "Multiple-choice questions, each with any number of choices");
  command.exclude_each_other({"--data", "--hellaswag", "--choices"});
  command.toggle("--exact-match", flags->exact_match,
                 "Answer the last turn of each chat in --data, and compare");
  command.number(
      "--batch", flags->batch, kExtent,
      "Windows of --data at a time. Default: 4, or fewer long ones, or 32 answers with --reward");
  command.number("--seq", flags->seq, kExtent,
                 "Tokens in a window, to which longer examples are cut. Default: 1024 or the "
                 "longest example, within the model's context");
  command.settings_here(
      {Setting::choice("--document-mask", flags->document_mask, kDocumentMaskNames)
           .says("on hides the documents in a window from each other. auto is as the model was "
                 "trained")});
  command.section("Scoring answers");
  command.texts(
      "--reward", flags->rewards,
      "Answer each record greedily, and score that by the sum of these: exact, number, json, "
      "choice, regex:PATTERN, length:N or command:PROGRAM, each with *WEIGHT if you like");
  command.exclude_each_other({"--reward", "--exact-match"});
  command.number("--max-tokens", flags->max_tokens, {1, 1 << 20},
                 "The most in an answer. Default: 512");
  command.text("--against", flags->against, "A second model, to see where the two differ");
  command.text("--out", flags->out,
               "A new file of JSON Lines, with each example's answer and reward");
  command.text("--page", flags->page, "An HTML page with the failures, or with the differences");
  command.settings(table_of(flags->examples));
  command.settings(table_of(flags->text));
  flags->compute.declare(command);
}

}  // namespace kiln::cli
