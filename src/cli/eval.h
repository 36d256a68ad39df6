#pragma once

#include "cli/flags.h"
#include "data/examples.h"

namespace kiln::cli {

struct EvalFlags : RunModelFlags {
  std::string hellaswag, choices;
  bool exact_match = false;
  std::vector<std::string> data;
  std::vector<std::string> rewards;
  std::optional<int64_t> max_tokens;
  std::string against, out, page;
  TextSettings text;
  ExampleOptions examples;
  std::set<std::string> given;  ///< The flags of `examples` that the command line has set.
  std::optional<int64_t> batch, seq;
  DocumentMaskChoice document_mask = DocumentMaskChoice::kAuto;
  ComputeFlags compute;
};

/// Returns `flags.examples` with what the run that wrote `folder` was given, if there is one: its
/// columns where the files have them, its system prompt and its template's variables.
[[nodiscard]] ExampleOptions options_of_run(const EvalFlags& flags, const Path& folder,
                                            const std::vector<Path>& files);

/// Rejects a set that the model cannot score.
[[nodiscard]] Examples examples_in(const std::vector<Path>& files, const Tokenizer& tokenizer,
                                   const ModelSource& model, const EvalFlags& flags,
                                   const ExampleOptions& options);

/// `kiln eval --reward`.
void evaluate_by_rewards(const EvalFlags& flags);

}  // namespace kiln::cli
