#include "cli/flags.h"
#include "core/check.h"
#include "io/checkpoint.h"
#include "io/llmc_model.h"

namespace kiln::cli {
namespace {

struct ConvertFlags {
  std::string model, to, out;
  int64_t seed = 0;
};

int run_convert(const ConvertFlags& flags) {
  const ModelSource source(flags.model);
  if (is_taken(flags.out)) reject("--out {}: it exists already", flags.out);
  const Weights weights = source.weights(flags.seed);
  if (flags.to == "hf") {
    write_model_folder(weights, source.tokenizer().value_or(Tokenizer::gpt2()), flags.out);
  } else {
    write_llmc_model(weights, flags.to == "llmc-bf16" ? DType::kBF16 : DType::kF32, flags.out);
  }
  return 0;
}

}  // namespace

void add_convert(Command& program) {
  const auto flags = std::make_shared<ConvertFlags>();
  Command command = program.add("convert", "Write a model in another format",
                                [flags] { return run_convert(*flags); });
  command.text("--model", flags->model, kModelHelp);
  command.choice("--to", flags->to, {"hf", "llmc-fp32", "llmc-bf16"}, "The format");
  command.text("--out", flags->out, "A new folder for hf, or else a new file");
  command.number("--seed", flags->seed, {0, INT64_MAX}, "For a preset's or a shape's weights");
  for (const char* name : {"--model", "--to", "--out"}) command.require(name);
}

}  // namespace kiln::cli
