#include "model/weight_store.h"

#include <algorithm>

#include "core/check.h"

namespace kiln {

ParameterTable with_blocks_in_slots(ParameterTable table, int64_t granule) {
  const bool are_frozen = static_cast<bool>(table.config.lora);
  std::vector<Span>& regions = (are_frozen ? table.frozen : table.trainable).regions;
  const int64_t first = regions[Layout::kFirstBlock].first;
  const int64_t size = round_up(
      std::ranges::max(std::span(regions).subspan(Layout::kFirstBlock), {}, &Span::count).count,
      granule);
  for (Parameter& parameter : table.parameters) {
    if (!parameter.is_block_matrix()) continue;
    if (parameter.trainable == are_frozen)
      fail("a store needs the blocks' matrices all to train, or none");
    parameter.offset += first + parameter.layer % WeightStore::kSlots * size -
                        regions[Layout::region_of(parameter)].first;
  }
  regions.resize(Layout::kFirstBlock);
  for (int64_t slot = 0; slot < WeightStore::kSlots; ++slot)
    regions.push_back({first + slot * size, size});
  return table;
}

}  // namespace kiln
