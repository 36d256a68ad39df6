#pragma once

namespace kiln::cli {

/// If stdout is a terminal, all that is printed there from now on has its control codes escaped,
/// since results quote data and models. A file or a pipe gets the exact bytes.
void escape_controls_on_stdout();

}  // namespace kiln::cli
