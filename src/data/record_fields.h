#pragma once

// Keeps account of which of a record's fields have been read, so that none is lost unseen.

#include "data/field_names.h"
#include "data/field_use.h"
#include "tokenizer/jinja/value.h"

namespace kiln {

/// What a field was read as.
enum class FieldRole : uint8_t { kNone, kChat, kPrompt, kAnswer, kSystem, kTools, kLabel, kOther };

struct RecordField {
  std::string name;  ///< As the record spells it.
  std::string key;   ///< As `normal_name` spells it.
  jinja::Value value;
  FieldRole role = FieldRole::kNone;
  bool is_ignored = false;

  /// Not null, blank or empty. A table's "[]" and "{}" are empty too.
  [[nodiscard]] bool is_filled() const;
};

/// The fields of a record or of a turn.
class RecordFields {
 public:
  using List = std::vector<RecordField*>;

  RecordFields(const jinja::Value& dict, const FieldNames& ignored);

  /// The fields of these names that have no role yet and are not ignored, in the order of `names`.
  [[nodiscard]] List present(const FieldNames& names);
  /// The named fields that are filled.
  [[nodiscard]] List filled(const FieldNames& names);
  /// Rejects the first filled one: its "NAME" `problem`; --ignore-field NAME leaves it out.
  void refuse(const FieldNames& names, std::string_view problem);

  [[nodiscard]] const std::vector<RecordField>& all() const { return fields_; }
  /// A new record of the fields that have no role yet.
  [[nodiscard]] jinja::Value unread() const;

 private:
  std::vector<RecordField> fields_;
};

/// A CSV file spells a truth value as its spreadsheet or its writer does.
[[nodiscard]] std::optional<bool> truth_of(const jinja::Value& value);
/// A field's text. A number counts as its digits, as it does in a CSV file.
[[nodiscard]] std::string string_in(const RecordField& field);
/// Like `is_filled`, but for a prompt or an answer, in which "[]" is text like any other.
[[nodiscard]] bool has_content(const RecordField* field);
/// The fields' texts, with a blank line between them.
[[nodiscard]] std::string joined_text(const RecordFields::List& fields);
/// Whether `text` has all the strings of a value in it, so that nothing is lost without the value.
[[nodiscard]] bool repeats(std::string_view text, const jinja::Value& value);

/// Whether the fields say to learn from their record or turn, or nothing if they are silent.
/// Rejects what is neither yes nor no, such as a weight of 0.5 or a mask of tokens. `label_field`
/// may be empty.
[[nodiscard]] std::optional<bool> read_loss_marks(RecordFields& fields,
                                                  const std::string& label_field);

/// Gathers the roles of fields over many records.
class FieldTally {
 public:
  void add(FieldRole role, const std::string& name);
  void add(const FieldTally& other);
  [[nodiscard]] bool has(FieldRole role, const std::string& name) const;
  /// A field counts as unused if no record's reading used it.
  [[nodiscard]] FieldUse result() const;

 private:
  std::vector<std::pair<FieldRole, std::string>> seen_;  ///< In the order that they came.
};

}  // namespace kiln
