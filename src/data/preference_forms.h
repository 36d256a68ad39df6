#pragma once

#include <array>
#include "data/example_forms.h"

namespace kiln {

/// Reads a record that has a chosen and a rejected answer. Each of the two is read as ExampleForms
/// reads a record whose only answer it is. Threads may share one.
class PreferenceForms {
 public:
  /// Rejects options that name an answer, or that score more than the answer.
  explicit PreferenceForms(const ExampleOptions& options);

  [[nodiscard]] static bool has_form(const jinja::Value& record, const ExampleOptions& options);
  /// The chosen one comes first.
  [[nodiscard]] std::array<Conversation, 2> read(const jinja::Value& record,
                                                 const FieldNames& unread_columns,
                                                 FieldTally& tally) const;

 private:
  ExampleOptions options_;
  std::array<ExampleForms, 2> sides_;
};

}  // namespace kiln
