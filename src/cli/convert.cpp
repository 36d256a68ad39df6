#include "cli/flags.h"

#include "formats/checkpoint.h"
#include "formats/llmc_model.h"

namespace kiln::cli {
namespace {

struct ConvertFlags {
  std::string model, to, out;
  TextSettings text;
  int64_t seed = 0;
};

int run_convert(const ConvertFlags& flags) {
  reject_if_taken(flags.out);
  ModelSource source(flags.model);
  const Tokenizer tokenizer = flags.text.tokenizer_for(
      source, flags.to == "hf" ? TokenizerUse::kDecoding : TokenizerUse::kIds);
  const WeightSource weights = source.weights(flags.seed);
  if (flags.to == "hf") {
    write_model_folder(weights, tokenizer, flags.out);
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
  declare_tokenizer(command, flags->text);
  command.number("--seed", flags->seed, {0, INT64_MAX}, "For a preset's or a shape's weights");
  for (const char* name : {"--model", "--to", "--out"}) command.require(name);
}

}  // namespace kiln::cli
