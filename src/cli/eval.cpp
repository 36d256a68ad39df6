#include <cmath>

#include "cli/flags.h"
#include "data/paths.h"
#include "infer/evaluate.h"
#include "infer/hellaswag.h"
#include "infer/loaded_model.h"
#include "system/json.h"

namespace kiln::cli {
namespace {

struct EvalFlags {
  std::string model, hellaswag;
  std::vector<std::string> data;
  TextSettings text;
  int64_t batch = 4;
  std::optional<int64_t> seq;
  ComputeFlags compute;
};

std::string measure_loss(const EvalFlags& flags) {
  const std::vector<Path> files = expand_paths(flags.data, "--data");
  ModelSource model(flags.model);
  const Tokenizer tokenizer = flags.text.tokenizer_for(model, use_for(files, TokenizerUse::kIds));
  const int64_t seq = resolve_seq(flags.seq, model.config());
  const TokenStream stream(files, tokenizer, model.config().vocab, flags.text.reading);
  if (stream.size() < 2)
    reject("--data {} has {} tokens; expected at least 2", flags.data[0], stream.size());
  const Evaluation result = with_loaded_model(
      flags.compute.open(), model, [&](Executor& executor, const Weights& weights) {
        return evaluate(executor, weights, stream, flags.batch, seq);
      });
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
  command.number("--batch", flags->batch, kExtent, "Windows of --data at a time");
  command.number("--seq", flags->seq, kExtent,
                 "Tokens in a window. Default: the model's context, up to 1024");
  flags->compute.declare(command);
}

}  // namespace kiln::cli
