#include "cli/example_flags.h"

#include "train/example_settings.h"

namespace kiln::cli {

void declare_examples(Command& command, ExampleOptions& options) {
  command.section("Chats and pairs");
  command.settings(
      table_of(options),
      {{"--train-on", "The tokens of a chat that are scored. Default: assistant"},
       {"--chat-template", "A Jinja file. Default: the model's own, or else ChatML"},
       {"--chat-date", "YYYY-MM-DD, for a template that prints the date. Default: today"},
       {"--messages-field", "The field with a chat. Default: messages, conversations"},
       {"--prompt-field", "The field with the prompt. Default: prompt, instruction, question"},
       {"--input-field", "The field that is added to an instruction. Default: input, context"},
       {"--completion-field",
        "The field with the answer. Default: completion, output, response, answer"},
       {"--system-field", "The field with a system prompt. Default: system, system_prompt"},
       {"--tools-field", "The field with the tools' schemas. Default: tools"}});
}

}  // namespace kiln::cli
