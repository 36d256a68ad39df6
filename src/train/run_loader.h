#pragma once

#include "data/example_loader.h"
#include "train/engine.h"
#include "train/run_data.h"

namespace kiln {

/// Gives each step of a run its batch, whether the data is text or examples.
class RunLoader {
 public:
  /// It refers to `data`. Of text, it reads only the rows that this rank's engine takes.
  RunLoader(const RunData& data, const Engine& engine);

  /// On the host. It stays valid until the next call.
  [[nodiscard]] Batch batch(int64_t step);

 private:
  std::optional<Loader> text_;  ///< There is either this or the next.
  std::optional<ExampleLoader> examples_;
  std::optional<DocumentMask> mask_;
};

}  // namespace kiln
