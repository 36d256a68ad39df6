#pragma once

#include "cli/command.h"
#include "data/examples.h"

namespace kiln::cli {

/// Declares the flags that say how records become examples.
void declare_examples(Command& command, ExampleOptions& options);

}  // namespace kiln::cli
