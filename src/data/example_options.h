#pragma once

#include "tokenizer/chat_template.h"

namespace kiln {

/// What each record holds.
enum class RecordKind : uint8_t {
  kExamples,
  kPreferences,  ///< A chosen answer and a rejected one.
  kLabelled,     ///< An answer that is desirable or not.
  kProblems,     ///< A prompt, for the model to answer.
};

/// How records become examples. An empty name of a field stands for the usual ones.
struct ExampleOptions {
  TrainOn train_on = TrainOn::kAssistant;
  std::string chat_template{};  ///< A file that takes the place of the model's template.
  std::string chat_date{};      ///< YYYY-MM-DD, or empty for today. A run must store a real one.
  std::string template_variables{};  ///< A JSON object. A record's own keys win.
  std::string system{};              ///< The system prompt of each record that has none.
  std::string messages_field{}, system_field{}, tools_field{}, label_field{};
  /// The fields of each list are joined.
  std::vector<std::string> prompt_fields{}, input_fields{}, completion_fields{};
  std::vector<std::string> ignored_fields{};
  RecordKind kind = RecordKind::kExamples;
  bool system_may_go_unused = false;  ///< It comes from a run, and not from the user.

  [[nodiscard]] bool reads_problems() const { return kind == RecordKind::kProblems; }
  [[nodiscard]] bool names_fields() const {
    return !messages_field.empty() || !prompt_fields.empty() || !completion_fields.empty();
  }
};

}  // namespace kiln
