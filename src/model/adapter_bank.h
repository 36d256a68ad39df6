#pragma once

#include <map>
#include "model/layers/adapter.h"
#include "model/weight_source.h"
#include "ops/mixed_adapters.h"

namespace kiln {

/// Adapters on one base, of which each row of a batch may take one. They count from 1. A layer
/// multiplies by all of them at once, so each one costs its arithmetic for all rows.
struct AdapterBank {
  int64_t size = 0;
  std::map<std::string, StackedAdapters> linears{};  ///< By `module_name`.
  OwnedTokens tokens{};
  Tensor embeddings{},
      head{};  ///< The rows of `tokens`, which are the same if the model ties them.
};

/// Reads only the adapters' own parameters, of which none may be on experts. A dry run only takes
/// the memory.
[[nodiscard]] AdapterBank load_adapter_bank(const Executor& executor,
                                            const std::vector<WeightSource>& adapters, DType dtype);

}  // namespace kiln
