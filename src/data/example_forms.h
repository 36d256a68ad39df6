#pragma once

// The forms in which records hold an example: messages, ShareGPT, Alpaca, prompt and completion.

#include "data/example_options.h"
#include "data/record_fields.h"

namespace kiln {

/// A record's example, before it is encoded.
struct Conversation {
  std::vector<Message> messages;
  jinja::Value tools{};
  jinja::Value variables{};  ///< For the template: a dict, or undefined.
  /// It is only a prompt and a completion, as strings, which can do without a template.
  bool is_plain_pair = false;
  /// False if the record's own label or weight says not to learn from it.
  bool is_wanted = true;
  /// Whether it has the system prompt of --system.
  bool has_given_system = false;
};

/// Reads records, each a dict. Names of fields match whatever their case. Threads may share one.
class ExampleForms {
 public:
  explicit ExampleForms(const ExampleOptions& options);

  /// A table must have one of these columns.
  [[nodiscard]] FieldNames main_fields() const;
  /// All further fields that are read or checked.
  [[nodiscard]] FieldNames other_fields() const;

  /// Whether it has the fields of one of the forms, or those of a preference.
  [[nodiscard]] bool has_form(const jinja::Value& record) const;
  /// Whether it has text and no example.
  [[nodiscard]] bool is_text(const jinja::Value& record) const;
  /// Rejects a record that is no example, or whose example could be wrong without a field that
  /// is not read. An empty answer is marked as not scored. `unread_columns` are the further
  /// columns of the record's table.
  [[nodiscard]] Conversation read(const jinja::Value& record, const FieldNames& unread_columns,
                                  FieldTally& tally) const;

 private:
  /// The names that a part of an example may have.
  struct Part {
    Part(const FieldNames& given, const FieldNames& usual);
    Part(const std::string& given, const FieldNames& usual);

    FieldNames names;
    bool is_given;
  };
  class Reading;

  ExampleOptions options_;
  jinja::Value variables_;
  Part messages_, prompt_, input_, completion_, system_, tools_;
};

}  // namespace kiln
