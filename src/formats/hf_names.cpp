#include "formats/hf_names.h"

#include <algorithm>

#include "core/check.h"

namespace kiln {
namespace {

/// The body's own prefixes, then those of DistributedDataParallel, torch.compile, FSDP, activation
/// checkpointing, Lightning, PEFT and TRL.
constexpr std::array<std::string_view, 11> kWrappers{"transformer",
                                                     "model",
                                                     "language_model",
                                                     "module",
                                                     "_orig_mod",
                                                     "_fsdp_wrapped_module",
                                                     "_checkpoint_wrapped_module",
                                                     "_forward_module",
                                                     "base_model",
                                                     "base_layer",
                                                     "pretrained_model"};

}  // namespace

HfName hf_name(const Parameter& parameter, const Family& family) {
  const HfLayout& layout = family.hf;
  const std::string block =
      parameter.layer == kNoLayer ? "" : fmt::format("{}{}.", layout.blocks, parameter.layer);
  std::string_view suffix = parameter.suffix();
  // A stack of experts is a parameter of their module, and no module of its own.
  if (parameter.experts > 0 && !parameter.is_adapter()) suffix = parameter.is_bias() ? "_bias" : "";
  const std::string name = fmt::format("{}{}{}", block, family.name_of(parameter.part).hf, suffix);
  std::string published = name;
  for (const auto& [module, in_files] : layout.renamings) {
    if (name.ends_with(module))
      published.replace(name.size() - module.size(), module.size(), in_files);
  }
  const bool is_turned = parameter.experts > 0 && layout.experts == ExpertStorage::kTransposed;
  return {std::string(parameter.role == Role::kHead ? "" : layout.body), name,
          (layout.transposed || is_turned) && parameter.is_block_matrix(),
          is_turned && parameter.part == "experts_up" && parameter.role != Role::kLoraA, published};
}

std::string unwrapped_name(std::string_view stored) {
  std::string name;
  for (std::size_t start = 0; start <= stored.size();) {
    const std::size_t end = std::min(stored.find('.', start), stored.size());
    const std::string_view word = stored.substr(start, end - start);
    if (std::ranges::count(kWrappers, word) == 0) name.append(name.empty() ? "" : ".").append(word);
    start = end + 1;
  }
  return name;
}

}  // namespace kiln
