#include <cmath>

#include "cli/example_flags.h"
#include "cli/flags.h"
#include "data/paths.h"
#include "infer/evaluate.h"
#include "infer/hellaswag.h"
#include "infer/loaded_model.h"
#include "system/json.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

struct EvalFlags {
  std::string model, hellaswag;
  std::vector<std::string> data;
  TextSettings text;
  ExampleOptions examples;
  int64_t batch = 4;
  std::optional<int64_t> seq;
  ComputeFlags compute;
};

template <class Data>
Evaluation loss_on(const Data& data, const ModelSource& model, int64_t seq,
                   const EvalFlags& flags) {
  return with_loaded_model(flags.compute.open(), model,
                           [&](Executor& executor, const Weights& weights) {
                             return evaluate(executor, weights, data, flags.batch, seq);
                           });
}

Evaluation loss_on_text(const std::vector<Path>& files, const Tokenizer& tokenizer,
                        const ModelSource& model, const EvalFlags& flags) {
  reject_example_settings(flags.examples);
  const int64_t seq = resolve_seq(flags.seq, model.config());
  const TokenStream stream(files, tokenizer, model.config().vocab, flags.text.reading);
  if (stream.size() < 2)
    reject("--data {} has {} tokens; expected at least 2", flags.data[0], stream.size());
  return loss_on(stream, model, seq, flags);
}

Evaluation loss_on_examples(const std::vector<Path>& files, const Tokenizer& tokenizer,
                            const ModelSource& model, const EvalFlags& flags) {
  const Config& config = model.config();
  const int64_t longest_row = resolve_seq(flags.seq, config, config.context);
  const Examples examples =
      read_examples(files, tokenizer, flags.text.reading, flags.examples, longest_row);
  const ExampleCounts counts = examples.counts();
  if (examples.size() == 0)
    reject("--data has nothing to score:\n{}", describe(counts, longest_row));
  if (std::ranges::max(examples.ids) >= config.vocab)
    reject("{} lacks some tokens of these examples; it was not trained on chats", flags.model);
  log_line(describe(counts, longest_row));
  return loss_on(examples, model,
                 resolve_seq(flags.seq, config,
                             std::clamp<int64_t>(counts.tokens, counts.longest,
                                                 std::max<int64_t>(counts.longest, 1024))),
                 flags);
}

std::string measure_loss(const EvalFlags& flags) {
  const std::vector<Path> files = expand_paths(flags.data, "--data");
  ModelSource model(flags.model);
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, use_for(files, TokenizerUse::kIds));
  const Evaluation result = holds_examples(files, flags.text.reading, flags.examples)
                                ? loss_on_examples(files, tokenizer, model, flags)
                                : loss_on_text(files, tokenizer, model, flags);
  if (!std::isfinite(result.loss)) fail("the loss is {}: {} overflows", result.loss, flags.model);
  const double perplexity = std::exp(result.loss);
  if (flags.compute.json)
    return to_line({{"loss", result.loss}, {"perplexity", perplexity}, {"tokens", result.tokens}});
  return fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens", result.loss, perplexity,
                     result.tokens);
}

std::string measure_hellaswag(const EvalFlags& flags) {
  ModelSource model(flags.model);
  const Tokenizer tokenizer = flags.text.tokenizer_for(
      model,
      is_tokenized_hellaswag(flags.hellaswag) ? TokenizerUse::kIds : TokenizerUse::kEncoding);
  const std::vector<Question> questions =
      read_hellaswag(flags.hellaswag, tokenizer, model.config());
  const Score score = with_loaded_model(flags.compute.open(), model,
                                        [&](Executor& executor, const Weights& weights) {
                                          return score_hellaswag(executor, weights, questions);
                                        });
  if (flags.compute.json)
    return to_line({{"accuracy", score.accuracy()},
                    {"correct", score.correct},
                    {"examples", score.questions}});
  return fmt::format("HellaSwag: {} of {}, accuracy {:.4f}", score.correct, score.questions,
                     score.accuracy());
}

int run_eval(const EvalFlags& flags) {
  if (flags.data.empty() && flags.hellaswag.empty())
    reject("--data or --hellaswag is required (see --help)");
  fmt::print("{}\n", flags.data.empty() ? measure_hellaswag(flags) : measure_loss(flags));
  return 0;
}

}  // namespace

void add_eval(Command& program) {
  const auto flags = std::make_shared<EvalFlags>();
  Command command = program.add("eval", "Measure a model's loss, or its HellaSwag score",
                                [flags] { return run_eval(*flags); });
  command.text("--model", flags->model, kModelHelp);
  command.require("--model");
  command.texts("--data", flags->data, kDataHelp);
  command.text("--hellaswag", flags->hellaswag, "HellaSwag's JSON Lines, or llm.c's file of it");
  command.exclude_each_other({"--data", "--hellaswag"});
  declare_text(command, flags->text);
  declare_examples(command, flags->examples);
  command.number("--batch", flags->batch, kExtent, "Windows of --data at a time");
  command.number(
      "--seq", flags->seq, kExtent,
      "Tokens in a window. Default: the model's context, up to 1024 or the longest example");
  flags->compute.declare(command);
}

}  // namespace kiln::cli
