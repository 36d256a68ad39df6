#include "cli/serve_adapters.h"
#include <algorithm>
#include "core/check.h"
#include "system/log.h"

namespace kiln::cli {
namespace {

ModelSource open_on(const ModelSource& model, const std::string& spec) {
  ModelSource adapter = model.with_adapter(spec);
  const auto is_on_experts = [](const Parameter& each) {
    return each.is_adapter() && each.experts > 0;
  };
  if (!adapter.adapter_leaves_base() ||
      std::ranges::any_of(ParameterTable(adapter.unmerged_weights(0).config).parameters,
                          is_on_experts))
    reject(
        "it adds tokens, or changes experts or a whole embedding, so it cannot share its base; "
        "serve it alone with --model {}",
        spec);
  return adapter;
}

}  // namespace

NamedAdapters open_adapters(const std::vector<std::string>& entries, const RunModelFlags& flags,
                            ModelSource& model) {
  constexpr std::size_t kMostAdapters = 64;
  NamedAdapters adapters;
  if (entries.empty()) return adapters;
  if (entries.size() > kMostAdapters)
    reject("there are {} adapters, and the limit is {}", entries.size(), kMostAdapters);
  if (model.attached_lora())
    reject("--adapter needs their base as --model, and {} is an adapter itself", flags.model);
  for (const std::string& entry : entries) {
    const std::size_t sign = entry.find('=');
    if (sign == 0 || sign >= entry.size() - 1) reject("--adapter {}: expected NAME=PATH", entry);
    const std::string name = entry.substr(0, sign);
    require_utf8(name, "an adapter's name");
    if (name == flags.model || std::ranges::count(adapters.names, name) > 0)
      reject("--adapter {}: another model has that name", entry);
    try {
      adapters.sources.push_back(open_on(model, entry.substr(sign + 1)));
    } catch (const InputError& error) {
      reject("--adapter {}: {}", entry, error.what());
    }
    adapters.names.push_back(name);
  }
  if (flags.quantize != "auto") return adapters;
  const auto on_nf4 =
      std::ranges::count(adapters.sources, Quantization::kNf4, &ModelSource::quantization);
  if (on_nf4 == 0) return adapters;
  if (on_nf4 < std::ssize(entries))
    reject(
        "only some of the adapters were trained on the base in nf4; choose one base for all with "
        "--quantize nf4 or none");
  notice_once(
      "the base is in nf4, as its adapters were trained; --quantize none keeps it as it is stored");
  model.set_quantization(Quantization::kNf4);
  return adapters;
}

}  // namespace kiln::cli
