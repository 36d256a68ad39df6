#pragma once

// Opens a run's data, splits off the validation set, and identifies both by their tokens.

#include "data/document_mask.h"
#include "data/hellaswag.h"
#include "data/loader.h"
#include "train/plan/run_directory.h"
#include "train/task/example_sets.h"

namespace kiln {

/// The validation data from one value of --data or --val.
struct ValidationSource {
  std::string name;
  std::vector<TokenStream> parts;  ///< All that is set aside, from different places in the source.
  double weight = 0;               ///< In the overall loss. Only the ratios between them matter.
  TokenStream tokens{};            ///< What is scored, once `limit_validation` has chosen it.
};

struct Dataset {
  Tokenizer tokenizer;
  /// If the data is chats or pairs. Then the streams and sources are empty.
  std::optional<ExampleSets> examples;
  std::optional<ScoredValidation> scored{};  ///< Set by --val-reward.
  int64_t first_new_token = 0;  ///< The model had no row for the tokens from this one on.
  bool gets_template = false;   ///< The model had no chat template, and the examples need one.
  /// The tokens are shards' ids or plain text's bytes, which every version of kiln reads alike.
  bool is_verbatim = false;
  TokenStream train, validation;  ///< Each has all sources, end to end.
  /// What the rows are drawn from: each source with its share of --weights, or else just `train`.
  std::vector<WeightedStream> mixture;
  std::vector<ValidationSource> validation_sources;
  std::optional<DocumentMask> document_mask;  ///< For text, in training and validation alike.
  std::vector<Question> hellaswag;
  int64_t seq = 0;  ///< Tokens in a row. Its default depends on how much data there is.
  /// The size and checksum of `train`, and the weights. A run stores this, and refuses to resume
  /// if it has changed.
  std::string identity;

  /// The validation loss is on data that is also trained on, and so is not shown as `val`.
  bool validates_on_train = false;

  /// False with --val none.
  [[nodiscard]] bool validates() const {
    return examples ? examples->validation.size() > 0 : !validation_sources.empty();
  }
};

/// Chooses the tokenizer, and reads and checks all of the data, which needs no device. If the model
/// is a shape with no vocabulary, it takes the tokenizer's.
[[nodiscard]] Dataset open_dataset(const TrainSettings& settings, ModelSource& model,
                                   const std::optional<RunDirectory::Resumed>& resumed);

/// The size and checksum of the validation set.
[[nodiscard]] std::string validation_identity(const Dataset& data);

/// Rejects data that differs between the ranks. All ranks must call it.
void require_same_data(const Dataset& data, const distributed::ProcessGroup& group);

/// Shortens the validation set to at most `targets` scored tokens, which the sources share equally
/// as far as they can. Returns a limit that gives the same set.
int64_t limit_validation(Dataset& data, int64_t targets);

}  // namespace kiln
