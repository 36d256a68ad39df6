#pragma once

namespace kiln::cli {

/// Sets up the process, whatever started it. Call it before any file is opened or thread started.
void set_up_process();

}  // namespace kiln::cli
