#pragma once

#include <string>

namespace kiln::serve {

/// The word after the program's name that makes it call `run_grammar_trial`.
inline constexpr const char* kGrammarTrialWord = "--grammar-trial";

/// Starts this program again to compile the grammar, with limits on its time and its memory that
/// only a process can have. Rejects a grammar that exceeds them. Few trials run at once, and one
/// that gets no turn in time throws an HttpError.
void try_grammar_in_process(const std::string& structural_tag);

/// The other process's side, which reads the grammar from standard input.
void run_grammar_trial();

}  // namespace kiln::serve
