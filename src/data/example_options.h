#pragma once

#include "tokenizer/chat_template.h"

namespace kiln {

/// How records become examples. An empty name of a field stands for the usual ones.
struct ExampleOptions {
  TrainOn train_on = TrainOn::kAssistant;
  std::string chat_template{};  ///< A file that takes the place of the model's template.
  std::string chat_date{};      ///< YYYY-MM-DD, or empty for today. A run must store a real one.
  std::string messages_field{}, prompt_field{}, input_field{}, completion_field{};
  std::string system_field{}, tools_field{};
  std::string system{};  ///< The text of --system.

  [[nodiscard]] bool names_fields() const {
    return !messages_field.empty() || !prompt_field.empty() || !completion_field.empty();
  }
};

}  // namespace kiln
