#pragma once

// The forms in which records hold an example: messages, ShareGPT, Alpaca, prompt and completion.

#include "data/examples.h"

namespace kiln {

/// A record's example, before it is encoded.
struct Conversation {
  std::vector<Message> messages;
  jinja::Value tools{};
  /// It is only a prompt and a completion, as strings, which can do without a template.
  bool is_plain_pair = false;
};

/// Reads records, each a dict. Names of fields match whatever their case.
class ExampleForms {
 public:
  explicit ExampleForms(const ExampleOptions& options);

  /// All that may be read.
  [[nodiscard]] std::vector<std::string> fields() const;
  [[nodiscard]] bool is_text(const jinja::Value& record) const;
  /// Whether it has the fields of one of the forms.
  [[nodiscard]] bool has_form(const jinja::Value& record) const;
  /// Rejects a record that is no example. An empty answer is marked as not scored.
  [[nodiscard]] Conversation read(const jinja::Value& record) const;

 private:
  /// The names that a field may have, with the preferred one first.
  struct Field {
    Field(const std::string& given, std::vector<std::string> usual);

    std::vector<std::string> names;
    bool is_given;
  };

  [[nodiscard]] static jinja::Value find(const jinja::Value& record, const Field& field);
  [[nodiscard]] bool has_messages(const jinja::Value& record) const;
  [[nodiscard]] Conversation read_pair(const jinja::Value& record) const;
  void check_fields(const jinja::Value& record) const;

  bool names_fields_;
  Field messages_, prompt_, input_, completion_, system_, tools_;
};

}  // namespace kiln
