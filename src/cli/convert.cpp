#include "cli/flags.h"
#include "formats/checkpoint.h"
#include "formats/llmc_model.h"
#include "infer/export_gguf.h"
#include "system/json.h"

namespace kiln::cli {
namespace {

struct ConvertFlags {
  std::string model, to, out;
  TextSettings text;
  gguf::Dtype dtype = gguf::Dtype::kF16;
  bool has_dtype = false;
  int64_t seed = 0;
  bool json = false;
};

void print_check(const ExportCheck& check, const ConvertFlags& flags) {
  if (flags.json) {
    fmt::print("{}\n", to_line({{"file", flags.out},
                                {"tokens", check.tokens},
                                {"max_logit_difference", check.largest_difference},
                                {"kl_divergence", check.divergence},
                                {"same_top_token", check.same_choices}}));
    return;
  }
  fmt::print(
      "Wrote {}. Read back, its logits differ from the source's by at most {:.2g}, with a KL "
      "divergence of {:.2g}. "
      "The likeliest token is the same at {} of {} places.\n",
      flags.out, check.largest_difference, check.divergence, check.same_choices, check.tokens);
}

TokenizerUse tokenizer_use(const std::string& format) {
  if (format == "gguf") return TokenizerUse::kEncoding;
  return format == "hf" ? TokenizerUse::kDecoding : TokenizerUse::kIds;
}

int run_convert(const ConvertFlags& flags) {
  if (flags.has_dtype && flags.to != "gguf") reject("--dtype needs --to gguf");
  reject_if_taken(flags.out);
  ModelSource source(flags.model);
  const Tokenizer tokenizer = flags.text.tokenizer_for(source, tokenizer_use(flags.to));
  const WeightSource weights = source.weights(flags.seed);
  if (flags.to == "gguf") {
    print_check(export_gguf(weights, tokenizer, flags.dtype, flags.out), flags);
    return 0;
  }
  if (flags.to == "hf") {
    write_model_folder(weights, tokenizer, flags.out);
  } else {
    write_llmc_model(weights, flags.to == "llmc-bf16" ? DType::kBF16 : DType::kF32, flags.out);
  }
  if (flags.json) fmt::print("{}\n", to_line({{"file", flags.out}}));
  return 0;
}

}  // namespace

void add_convert(Command& program) {
  const auto flags = std::make_shared<ConvertFlags>();
  Command command = program.add(
      {"convert", "Write a model in another format", "--model run --to gguf --out model.gguf"},
      [flags] { return run_convert(*flags); });
  command.section("The model and the format");
  command.text("--model", flags->model, kModelHelp);
  command.choice("--to", flags->to, {"hf", "gguf", "llmc-fp32", "llmc-bf16"}, "The format");
  command.text("--out", flags->out, "A new folder for hf, or else a new file");
  Setting dtype = Setting::choice("--dtype", flags->dtype, gguf::kDtypeNames);
  dtype.set = [flags, set = dtype.set](const Setting::Values& values) {
    flags->has_dtype = true;
    set(values);
  };
  command.settings({dtype}, {{"--dtype", "How a GGUF file stores the matrices"}});
  declare_tokenizer(command, flags->text);
  command.number("--seed", flags->seed, {0, INT64_MAX}, "For a preset's or a shape's weights");
  declare_json(command, flags->json);
  for (const char* name : {"--model", "--to", "--out"}) command.require(name);
}

}  // namespace kiln::cli
