#include "settings/example_settings.h"

#include "core/check.h"

namespace kiln {

SettingsTable table_of(ExampleOptions& options) {
  static constexpr std::array<std::string_view, 2> kTrainOnNames{"assistant", "all"};
  using enum Setting::Scope;
  const SettingsTable chats{
      Setting::choice("--train-on", options.train_on, kTrainOnNames)
          .says("The tokens of a chat that are scored"),
      Setting::text("--chat-template", options.chat_template)
          .with(kPath)
          .says("A Jinja file. Default: the model's own, or else ChatML"),
      Setting::text("--chat-date", options.chat_date)
          .says("YYYY-MM-DD, for a template that prints the date. Default: today"),
      Setting::text("--chat-template-kwargs", options.template_variables)
          .says(R"(Variables for the template, such as {"enable_thinking": false})"),
      Setting::text("--system", options.system)
          .says("The system prompt of each chat or pair that has none"),
  };
  const SettingsTable fields{
      Setting::text("--messages-field", options.messages_field)
          .says("The field with a chat. Default: messages, conversations"),
      Setting::repeated("--prompt-field", options.prompt_fields)
          .says("The field with the prompt; given again, they are joined. Default: prompt, "
                "instruction, question"),
      Setting::repeated("--input-field", options.input_fields)
          .says("A field that is added to the prompt; it may be given again. Default: input, "
                "context"),
      Setting::repeated("--completion-field", options.completion_fields)
          .says("The field with the answer; given again, they are joined. Default: completion, "
                "output, response, answer"),
      Setting::text("--system-field", options.system_field)
          .says("The field with a system prompt. Default: system, system_prompt"),
      Setting::text("--tools-field", options.tools_field)
          .says("The field with the tools' schemas. Default: tools, functions"),
      Setting::text("--label-field", options.label_field)
          .says("A field in which false or 0 marks an answer that is not to be learned"),
      Setting::repeated("--ignore-field", options.ignored_fields)
          .says("A field of records or turns to leave out; it may be given again"),
  };
  SettingsTable table = joined({under_heading("Chats and pairs", chats),
                                under_heading("The fields of chats and pairs", fields)});
  for (Setting& row : table) row.on_resume = Setting::OnResume::kReadsData;
  return table;
}

void reject_example_settings(const ExampleOptions& options) {
  if (const std::vector<std::string> names = changed_names(options); !names.empty())
    reject("{} applies to chats and pairs, and the data is text", names[0]);
}

}  // namespace kiln
