#include "train/plan/starting_weights.h"

#include "formats/stored_mask.h"

namespace kiln {

WeightSource starting_weights(const RunPlan& plan) {
  const auto& resumed = plan.directory.resumed();
  // A resumed adapter is attached to the plan's model, which has its base.
  const bool is_in_checkpoint = resumed && !plan.model.config().lora;
  WeightSource weights =
      is_in_checkpoint ? resumed->snapshot.weights() : plan.model.weights(plan.step.seed);
  if (const DocumentMaskChoice mask = plan.settings.document_mask;
      mask != DocumentMaskChoice::kAuto)
    weights = with_document_mask(weights, mask == DocumentMaskChoice::kOn);
  if (is_in_checkpoint) return weights;
  if (plan.settings.init == InitChoice::kZero)
    weights.read = zero_initialised(weights.config, plan.step.seed).read;
  // Fresh weights follow from the shape and the seed, which the ranks have compared already.
  if (plan.group.ranks() == 1 || plan.model.is_fresh()) return weights;
  // The engine reads each tensor once and in order, so the checksum is complete at the last.
  weights.read = [read = weights.read, group = plan.group,
                  last = ParameterTable(weights.config).parameters.back().index,
                  checksum = uint32_t{0}](const Parameter& parameter) mutable {
    Tensor tensor = read(parameter);
    checksum = crc32_of(
        {static_cast<const char*>(tensor.data()), static_cast<std::size_t>(tensor.bytes())},
        checksum);
    if (parameter.index == last)
      group.require_same(
          {{"the starting weights (--model)", fmt::format("the checksum {:08x}", checksum)}});
    return tensor;
  };
  return weights;
}

}  // namespace kiln
