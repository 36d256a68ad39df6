#include "cli/flags.h"

namespace kiln::cli {

void ComputeFlags::declare(Command& command) {
  command.settings(table_of(*this));
  declare_json(command, json);
}

void RunModelFlags::declare_model(Command& command) {
  command.text("--model", model, kModelHelp);
  command.require("--model");
  command.text("--base", base, kBaseHelp);
  declare_quantize(command);
}

void RunModelFlags::declare_quantize(Command& command) {
  command.choice("--quantize", quantize, {"auto", "none", "fp8", "int4", "nf4"},
                 "Keep the layers' matrices in 8 or 4 bits. auto is nf4 for an adapter that was "
                 "trained so, and else none");
}

ModelSource RunModelFlags::open() const {
  using enum Quantization;
  ModelSource source(model, base);
  for (const Quantization format : {kNone, kFp8, kInt4, kNf4}) {
    if (quantize == to_string(format)) source.set_quantization(format);
  }
  return source;
}

void declare_json(Command& command, bool& json) {
  command.section("Output");
  command.toggle("--json", json, "Print the result as JSON");
}

void declare_tokenizer(Command& command, TextSettings& settings) {
  command.settings_here(rows_named(table_of(settings), {"--tokenizer"}));
}

void declare_text_files(Command& command, TextSettings& settings) {
  command.settings(rows_named(table_of(settings),
                              {"--format", "--text-field", "--skip-bad-records", "--literal-quotes",
                               "--raw", "--special-tokens", "--no-special-tokens"}));
}

}  // namespace kiln::cli
