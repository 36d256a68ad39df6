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
       {"--chat-template-kwargs",
        R"(Variables for the template, such as {"enable_thinking": false})"},
       {"--system", "The system prompt of each chat or pair that has none"}});
  command.section("The fields of chats and pairs");
  command.settings(
      table_of(options),
      {{"--messages-field", "The field with a chat. Default: messages, conversations"},
       {"--prompt-field",
        "The field with the prompt; given again, they are joined. Default: prompt, instruction, "
        "question"},
       {"--input-field",
        "A field that is added to the prompt; it may be given again. Default: input, context"},
       {"--completion-field",
        "The field with the answer; given again, they are joined. Default: completion, output, "
        "response, answer"},
       {"--system-field", "The field with a system prompt. Default: system, system_prompt"},
       {"--tools-field", "The field with the tools' schemas. Default: tools, functions"},
       {"--label-field", "A field in which false or 0 marks an answer that is not to be learned"},
       {"--ignore-field", "A field of records or turns to leave out; it may be given again"}});
}

}  // namespace kiln::cli
