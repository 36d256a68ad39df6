#include <algorithm>

#include "cli/flags.h"
#include "formats/checkpoint.h"
#include "formats/hf_config.h"
#include "formats/llmc_model.h"
#include "formats/model_card.h"
#include "infer/export_gguf.h"
#include "system/json.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

struct ConvertFlags {
  std::string model, base, to, out, dtype;
  TextSettings text;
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

TokenizerUse tokenizer_use(const ConvertFlags& flags) {
  // With less than kEncoding, GPT-2's tokenizer is left out if it cannot be had offline.
  const bool is_folder = flags.to == "hf" || flags.to == "peft";
  if (flags.to == "gguf" || (is_folder && flags.text.tokenizer == "gpt2"))
    return TokenizerUse::kEncoding;
  return is_folder ? TokenizerUse::kDecoding : TokenizerUse::kIds;
}

gguf::Dtype gguf_dtype(const std::string& name) {
  if (name.empty()) return gguf::Dtype::kF16;
  return static_cast<gguf::Dtype>(std::ranges::find(gguf::kDtypeNames, name) -
                                  gguf::kDtypeNames.begin());
}

HfDtype hf_dtype(const std::string& name, const WeightSource& weights) {
  if (name == "f32") return HfDtype::kF32;
  if (!name.empty()) return name == "f16" ? HfDtype::kF16 : HfDtype::kBf16;
  if (!weights.hf_config.empty()) return export_dtype(weights.hf_config);
  // An llm.c file has no config, and one dtype for all tensors. The last is a small one.
  const Tensor last = weights.read(ParameterTable(weights.config).parameters.back());
  return last.dtype() == DType::kBF16 ? HfDtype::kBf16 : HfDtype::kF32;
}

void write_adapter(const ModelSource& source, const Tokenizer& tokenizer,
                   const ConvertFlags& flags) {
  if (!source.has_adapter())
    reject("--to {} writes an adapter, and {} is a whole model; train with --lora for one",
           flags.to, flags.model);
  const WeightSource weights = source.unmerged_weights(flags.seed);
  if (flags.to == "gguf-adapter") {
    if (!source.adapter_leaves_base() || weights.config.lora.token_rows)
      reject(
          "this adapter also changes its base's embeddings, which llama.cpp's adapters cannot; "
          "--to gguf merges it");
    export_gguf_adapter(weights, gguf_dtype(flags.dtype), flags.out);
    return;
  }
  if (!status_of(source.own_folder() / kAdapterBaseName))
    reject("{} is a PEFT folder already", flags.model);
  const AdapterBase base = source.adapter_base(flags.seed);
  if (base.write_copy)
    notice_once(fmt::format("the adapter needs its base, {}, which belongs to a run; keep that too",
                            base.name));
  write_folder(flags.out, [&](const Path& partial) {
    write_peft_adapter(weights, base, partial);
    tokenizer.save(partial);
    for (const auto& [name, text] : model_card(source.own_folder(), CardFor::kAdapter))
      write_file(partial / name, text);
  });
}

int run_convert(const ConvertFlags& flags) {
  if (!flags.dtype.empty() && (flags.to.starts_with("llmc") || flags.to == "peft"))
    reject("--dtype needs --to hf or --to gguf; {} has its own", flags.to);
  if (flags.dtype.starts_with('q') && flags.to != "gguf")
    reject("--dtype {} needs --to gguf", flags.dtype);
  reject_if_taken(flags.out);
  ModelSource source(flags.model, flags.base);
  const Tokenizer tokenizer = flags.text.tokenizer_for(source, tokenizer_use(flags));
  const WeightSource weights = source.weights(flags.seed);
  if (flags.to == "gguf") {
    print_check(export_gguf(weights, tokenizer, gguf_dtype(flags.dtype), flags.out), flags);
    return 0;
  }
  if (flags.to == "peft" || flags.to == "gguf-adapter") {
    write_adapter(source, tokenizer, flags);
  } else if (flags.to == "hf") {
    write_model_folder(weights, tokenizer, flags.out, hf_dtype(flags.dtype, weights),
                       model_card(source.own_folder(), CardFor::kModel));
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
  command.text("--base", flags->base, kBaseHelp);
  command.choice(
      "--to", flags->to, {"hf", "peft", "gguf", "gguf-adapter", "llmc-fp32", "llmc-bf16"},
      "The format. peft and gguf-adapter are an adapter alone, and the others have it merged in");
  command.text("--out", flags->out, "A new folder for hf and peft, or else a new file");
  command.choice("--dtype", flags->dtype, {gguf::kDtypeNames.begin(), gguf::kDtypeNames.end()},
                 "How the weights are stored. Default: the model's own for hf, and f16 for gguf");
  declare_tokenizer(command, flags->text);
  command.number("--seed", flags->seed, {0, INT64_MAX}, "For a preset's or a shape's weights");
  declare_json(command, flags->json);
  for (const char* name : {"--model", "--to", "--out"}) command.require(name);
}

}  // namespace kiln::cli
