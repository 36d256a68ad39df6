#include <cmath>

#include "cli/flags.h"
#include "infer/evaluate.h"
#include "io/json.h"
#include "io/paths.h"

namespace kiln::cli {
namespace {

struct EvalFlags {
  std::string model, tokenizer;
  std::vector<std::string> data;
  int64_t batch = 4;
  std::optional<int64_t> seq;
  ComputeFlags compute;
};

int run_eval(const EvalFlags& flags) {
  const std::vector<Path> files = expand_paths(flags.data, "--data");
  const ModelAndTokenizer source(flags.model, flags.tokenizer, files);
  const Config& config = source.model.config();
  const int64_t seq = resolve_seq(flags.seq, config);
  const TokenStream stream = source.open(files);
  const Compute compute = flags.compute.open();

  Workspace workspace(compute, plan_bytes(compute, [&](Ops& op) {
                        std::ignore = evaluate(op, allocate_weights(op, config, compute.dtype),
                                               stream, flags.batch, seq);
                      }));
  const Weights weights = upload_weights(workspace.ops(), source.model.weights(0), compute.dtype);
  const Evaluation result = evaluate(workspace.ops(), weights, stream, flags.batch, seq);
  if (!std::isfinite(result.loss)) fail("the loss is {}: {} is damaged", result.loss, flags.model);
  const double perplexity = std::exp(result.loss);
  if (flags.compute.json) {
    fmt::print(
        "{}\n",
        to_line({{"loss", result.loss}, {"perplexity", perplexity}, {"tokens", result.tokens}}));
  } else {
    fmt::print("loss {:.4f}, perplexity {:.2f}, over {} tokens\n", result.loss, perplexity,
               result.tokens);
  }
  return 0;
}

}  // namespace

void add_eval(Command& program) {
  const auto flags = std::make_shared<EvalFlags>();
  Command command =
      program.add("eval", "Measure a model's loss", [flags] { return run_eval(*flags); });
  command.text("--model", flags->model, kModelHelp);
  command.texts("--data", flags->data,
                "Text files and llm.c token shards, as files, folders or globs");
  command.require("--model");
  command.require("--data");
  declare_tokenizer(command, flags->tokenizer);
  command.number("--batch", flags->batch, kExtent, "Windows at a time");
  command.number("--seq", flags->seq, kExtent,
                 "Tokens in a window. Default: the model's context, up to 1024");
  flags->compute.declare(command);
}

}  // namespace kiln::cli
