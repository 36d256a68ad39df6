#include "model/adapter_bank.h"
#include "core/host_tensor.h"

namespace kiln {
namespace {

/// One adapter's A and B for one part of a module, such as "k" of "qkv".
struct PlacedAdapter {
  int32_t owner;
  Parameter a, b;
  int64_t first_output, first_column;
};

struct StackLayout {
  int64_t inputs = 0, outputs = 0, width = 0;
  std::vector<PlacedAdapter> parts{};
};

void add_to_layouts(const Config& config, int32_t owner,
                    std::map<std::string, StackLayout>& layouts) {
  // Each adapter starts at a multiple of the CPU's widest vector. So its sums have the same order,
  // and the same bits, whichever others there are.
  constexpr int64_t kGranule = 16;
  std::map<std::string, int64_t> outputs;
  std::map<std::string, int64_t> first_output;
  std::map<std::string, Parameter> a_of;
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    const std::string module = module_name(parameter.layer, parameter.module);
    const std::string part = module_name(parameter.layer, parameter.part);
    if (parameter.is_block_matrix())
      first_output[part] = std::exchange(outputs[module], outputs[module] + parameter.shape[0]);
    if (parameter.role == Role::kLoraA) a_of[part] = parameter;
    if (parameter.role != Role::kLoraB) continue;
    StackLayout& layout = layouts[module];
    layout.inputs = a_of.at(part).shape[1];
    layout.outputs = outputs.at(module);
    layout.parts.push_back({owner, a_of.at(part), parameter, first_output.at(part), layout.width});
    layout.width += config.lora.rank;
  }
  for (auto& [module, layout] : layouts) layout.width = round_up(layout.width, kGranule);
}

Tensor on_device(const Executor& executor, const Tensor& host, DType dtype) {
  Tensor device = executor.allocate(host.shape(), dtype);
  executor.upload(host, device);
  return device;
}

StackedAdapters load_stack(const Executor& executor, const StackLayout& layout,
                           const std::vector<WeightSource>& adapters, DType dtype) {
  StackedAdapters stack{executor.allocate({layout.width, layout.inputs}, dtype),
                        executor.allocate({layout.outputs, layout.width}, dtype),
                        executor.allocate({layout.width}, DType::kI32)};
  if (executor.dry()) return stack;
  const StackedAdapters host{host_tensor(stack.a.shape()), host_tensor(stack.b.shape()),
                             host_tensor({layout.width}, DType::kI32)};
  for (const PlacedAdapter& part : layout.parts) {
    const WeightSource& source = adapters[part.owner - 1];
    const int64_t rank = source.config.lora.rank;
    const auto scale = static_cast<float>(source.config.lora.scale());
    std::fill_n(host.owners.as<int32_t>() + part.first_column, rank, part.owner);
    convert_on_host(source.read(part.a), host.a.slice(part.first_column, rank));
    const Tensor b = with_dtype(source.read(part.b), DType::kF32);
    float* corner = host.b.as<float>() + part.first_output * layout.width + part.first_column;
    for (int64_t i = 0; i < b.size(); ++i)
      corner[i / rank * layout.width + i % rank] = scale * b.as<float>()[i];
  }
  executor.upload(host.a, stack.a);
  executor.upload(host.b, stack.b);
  executor.upload(host.owners, stack.owners);
  return stack;
}

void load_token_rows(const Executor& executor, const std::vector<WeightSource>& adapters,
                     DType dtype, AdapterBank& bank) {
  int64_t count = 0;
  for (const WeightSource& source : adapters) count += source.config.lora.token_rows.padded_size();
  if (count == 0) return;
  const Config& config = adapters.front().config;
  const OwnedTokens tokens{host_tensor({count}, DType::kI32), host_tensor({count}, DType::kI32)};
  std::ranges::fill(elements<int32_t>(tokens.owners), -1);  // The padding has no owner.
  const Tensor embeddings = host_tensor({count, config.channels});
  const Tensor head = host_tensor({count, config.channels});
  int64_t first = 0;
  int32_t owner = 0;
  for (const WeightSource& source : adapters) {
    const TokenRows& own = source.config.lora.token_rows;
    std::ranges::copy(own.ids(), tokens.ids.as<int32_t>() + first);
    std::fill_n(tokens.owners.as<int32_t>() + first, own.size(), ++owner);
    for (const Parameter& rows : ParameterTable(source.config).parameters) {
      if (rows.is_token_rows)
        convert_on_host(source.read(rows),
                        (rows.role == Role::kHead ? head : embeddings).slice(first, own.size()));
    }
    first += own.padded_size();
  }
  bank.tokens = {on_device(executor, tokens.ids, DType::kI32),
                 on_device(executor, tokens.owners, DType::kI32)};
  bank.embeddings = on_device(executor, embeddings, dtype);
  bank.head = config.tied ? bank.embeddings : on_device(executor, head, dtype);
}

}  // namespace

AdapterBank load_adapter_bank(const Executor& executor, const std::vector<WeightSource>& adapters,
                              DType dtype) {
  std::map<std::string, StackLayout> layouts;
  for (int32_t i = 0; i < std::ssize(adapters); ++i)
    add_to_layouts(adapters[i].config, i + 1, layouts);
  AdapterBank bank{std::ssize(adapters)};
  for (const auto& [module, layout] : layouts)
    bank.linears[module] = load_stack(executor, layout, adapters, dtype);
  load_token_rows(executor, adapters, dtype, bank);
  return bank;
}

}  // namespace kiln
