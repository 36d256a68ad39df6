#pragma once

#include "data/example_forms.h"
#include "data/examples.h"

namespace kiln {

/// Reads a record as a prompt that the model is to answer. Threads may share one.
class ProblemForms {
 public:
  explicit ProblemForms(const ExampleOptions& options);

  /// The names that the right answer may have, from the best to the least fitting.
  [[nodiscard]] const FieldNames& answer_names() const { return answer_names_; }
  /// The conversation ends in a stand-in answer, which is the only turn that is scored.
  [[nodiscard]] std::pair<Conversation, Problem> read(const jinja::Value& record,
                                                      const FieldNames& unread_columns,
                                                      FieldTally& tally) const;

 private:
  ExampleOptions options_;
  FieldNames answer_names_;
  ExampleForms forms_;
};

}  // namespace kiln
