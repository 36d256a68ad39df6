#include "train/example_settings.h"

#include "core/check.h"

namespace kiln {

SettingsTable table_of(ExampleOptions& options) {
  static constexpr std::array<std::string_view, 2> kTrainOnNames{"assistant", "all"};
  SettingsTable table{
      Setting::choice("--train-on", options.train_on, kTrainOnNames),
      Setting::text("--chat-template", options.chat_template).with_scope(Setting::Scope::kPath),
      Setting::text("--chat-date", options.chat_date),
      Setting::text("--chat-template-kwargs", options.template_variables),
      Setting::text("--system", options.system),
      Setting::text("--messages-field", options.messages_field),
      Setting::repeated("--prompt-field", options.prompt_fields),
      Setting::repeated("--input-field", options.input_fields),
      Setting::repeated("--completion-field", options.completion_fields),
      Setting::text("--system-field", options.system_field),
      Setting::text("--tools-field", options.tools_field),
      Setting::text("--label-field", options.label_field),
      Setting::repeated("--ignore-field", options.ignored_fields),
  };
  for (Setting& setting : table) {
    const Setting::Values usual{setting.choices.empty() ? "" : setting.choices[0]};
    setting.get = [usual, get = setting.get] { return get() == usual ? Setting::Values() : get(); };
  }
  return table;
}

void reject_example_settings(ExampleOptions options) {
  for (const Setting& setting : table_of(options)) {
    if (!setting.get().empty())
      reject("{} applies to chats and pairs, and the data is text", setting.name);
  }
}

}  // namespace kiln
