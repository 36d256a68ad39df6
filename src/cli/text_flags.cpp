#include "cli/text_flags.h"

#include "train/settings.h"

namespace kiln::cli {

void declare_tokenizer(Command& command, TextSettings& settings) {
  std::string help = "gpt2, bytes, a hub id, or a tokenizer's file or folder";
  if (settings.tokenizer.empty()) help += ". Default: the model's own, or else by its vocabulary";
  command.settings(table_of(settings), {{"--tokenizer", help}});
}

void declare_text(Command& command, TextSettings& settings) {
  declare_tokenizer(command, settings);
  command.settings(
      table_of(settings),
      {{"--format", "Of text files. auto goes by the name, and then by the first line"},
       {"--text-field", "The field of each JSON line that has the text"},
       {"--raw", "Keep plain text's bytes: any encoding, CRLF and byte-order marks"},
       {"--special-tokens", "Read <|endoftext|> in the text as that token"}});
}

}  // namespace kiln::cli
