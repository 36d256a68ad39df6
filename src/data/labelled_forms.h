#pragma once

#include "data/preference_forms.h"

namespace kiln {

/// Reads a record whose label says whether its answer is desirable. A record with a chosen and a
/// rejected answer gives one of each. Threads may share one.
class LabelledForms {
 public:
  explicit LabelledForms(const ExampleOptions& options);

  /// Each conversation with its label. Only its last answer is scored.
  [[nodiscard]] std::vector<std::pair<Conversation, bool>> read(const jinja::Value& record,
                                                                const FieldNames& unread_columns,
                                                                FieldTally& tally) const;

 private:
  ExampleOptions options_;
  FieldNames label_names_;
  ExampleForms forms_;
  std::optional<PreferenceForms> preferences_;  ///< Unless the options name an answer or a label.
};

}  // namespace kiln
