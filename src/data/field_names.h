#pragma once

// The names that data sets give to the fields of a record, spelled as `normal_name` spells them.
// docs/chats.md lists them for users.

#include <string>
#include <vector>

namespace kiln {

using FieldNames = std::vector<std::string>;

namespace usual_fields {

// The parts of an example.
inline const FieldNames messages{"messages", "conversations", "conversation"};
inline const FieldNames prompt{"prompt", "instruction", "question"};
inline const FieldNames input{"input", "context"};
inline const FieldNames completion{"completion", "output", "response", "answer"};
inline const FieldNames system{"system", "system_prompt", "system_message", "system_instruction"};
inline const FieldNames tools{"tools", "functions"};
inline const FieldNames history{"history", "chat_history", "conversation_history"};
inline const FieldNames variables{"chat_template_kwargs"};

/// True or 1 says to learn from a record or a turn, and false or 0 says not to.
inline const FieldNames loss_marks{"weight",   "loss_weight", "sample_weight",  "loss_scale",
                                   "loss",     "loss_mask",   "step_loss_mask", "train",
                                   "training", "trainable",   "kto_tag"};
/// Fields in which true marks what is not to be learned.
inline const FieldNames skip_marks{"masked"};
/// False or 0 marks a bad answer in some data sets, and is one of the classes in others.
inline const FieldNames labels{"label", "reward", "correct", "is_correct", "desirable"};

// kiln does not read the rest, and an example may be wrong without them.
inline const FieldNames masks{"mask", "completion_mask", "assistant_masks", "train_detail",
                              "train_on"};
inline const FieldNames preferences{
    "chosen",          "rejected",          "chosen_response",  "rejected_response",
    "response_chosen", "response_rejected", "preferred_output", "non_preferred_output"};
inline const FieldNames media{"image",  "images", "image_url", "image_path", "audio",
                              "audios", "video",  "videos",    "attachments"};
inline const FieldNames template_settings{"enable_thinking", "reasoning_effort"};
/// What a question is asked about.
inline const FieldNames material{"contexts", "document", "documents", "passage",
                                 "passages", "article",  "evidence",  "background",
                                 "table",    "schema",   "choices",   "options"};
inline const FieldNames other_prompts{"query", "problem"};
inline const FieldNames other_answers{"solution", "target", "reasoning",   "reasoning_content",
                                      "thinking", "cot",    "complex_cot", "chain_of_thought"};

}  // namespace usual_fields

[[nodiscard]] inline FieldNames all_names(std::initializer_list<FieldNames> lists) {
  FieldNames all;
  for (const FieldNames& names : lists) all.insert(all.end(), names.begin(), names.end());
  return all;
}

}  // namespace kiln
