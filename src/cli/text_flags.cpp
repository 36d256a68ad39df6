#include "cli/text_flags.h"

#include "train/settings.h"

namespace kiln::cli {

void declare_tokenizer(Command& command, TextSettings& settings) {
  std::string help = "gpt2, bytes, a hub id, or a tokenizer's file or folder";
  if (settings.tokenizer.empty()) help += ". Default: the model's own, or else by its vocabulary";
  command.settings(table_of(settings), {{"--tokenizer", help}});
}

void declare_text_files(Command& command, TextSettings& settings) {
  command.section("Reading the data");
  command.settings(
      table_of(settings),
      {{"--format", "Of text files. auto goes by the name, and then by the first line"},
       {"--text-field",
        "The field or column with the text; given again, they are joined. Default: text"},
       {"--skip-bad-records", "Count and leave out bad records, instead of stopping at one"},
       {"--literal-quotes", "In CSV and TSV, quotation marks do not enclose cells"},
       {"--raw", "Keep plain text's bytes: any encoding, CRLF and byte-order marks"},
       {"--special-tokens", "Read <|endoftext|> and the like as tokens, even within a line"},
       {"--no-special-tokens", "Read <|endoftext|> and the like as plain characters"}});
}

void declare_reading(Command& command, TextSettings& settings) {
  declare_text_files(command, settings);
  declare_tokenizer(command, settings);
}

void declare_text(Command& command, TextSettings& settings) {
  declare_reading(command, settings);
  command.settings(
      table_of(settings),
      {{"--bin-dtype", "Of the ids in a .bin with no header. Default: uint16, if they seem so"},
       {"--text-memory", "MiB. Text whose tokens need more is cached on disk"}});
}

}  // namespace kiln::cli
