#include "cli/flags.h"

namespace kiln::cli {

void ComputeFlags::declare(Command& command) {
  command.settings(table_of(*this));
  declare_json(command, json);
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
