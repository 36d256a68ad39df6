#include "formats/hf_names.h"

#include <algorithm>

#include "core/check.h"

namespace kiln {
namespace {

struct Row {
  std::string_view part, gpt2, llama;
};
constexpr std::array<Row, 16> kRows{{{"wte", "wte", "embed_tokens"},
                                     {"wpe", "wpe", ""},
                                     {"norm1", "ln_1", "input_layernorm"},
                                     {"qkv", "attn.c_attn", ""},
                                     {"q", "", "self_attn.q_proj"},
                                     {"k", "", "self_attn.k_proj"},
                                     {"v", "", "self_attn.v_proj"},
                                     {"q_norm", "", "self_attn.q_norm"},
                                     {"k_norm", "", "self_attn.k_norm"},
                                     {"proj", "attn.c_proj", "self_attn.o_proj"},
                                     {"norm2", "ln_2", "post_attention_layernorm"},
                                     {"gate", "", "mlp.gate_proj"},
                                     {"up", "mlp.c_fc", "mlp.up_proj"},
                                     {"down", "mlp.c_proj", "mlp.down_proj"},
                                     {"final_norm", "ln_f", "norm"},
                                     {"head", "lm_head", "lm_head"}}};

/// The body's own prefixes, then those of DistributedDataParallel, torch.compile, FSDP, activation
/// checkpointing, Lightning, PEFT and TRL.
constexpr std::array<std::string_view, 10> kWrappers{"transformer",
                                                     "model",
                                                     "module",
                                                     "_orig_mod",
                                                     "_fsdp_wrapped_module",
                                                     "_checkpoint_wrapped_module",
                                                     "_forward_module",
                                                     "base_model",
                                                     "base_layer",
                                                     "pretrained_model"};

}  // namespace

std::string_view hf_blocks_name(Architecture arch) {
  return arch == Architecture::kGpt2 ? "h." : "layers.";
}

HfName hf_name(const Parameter& parameter, Architecture arch) {
  const bool is_gpt2 = arch == Architecture::kGpt2;
  const auto* row = std::ranges::find(kRows, parameter.part, &Row::part);
  if (row == kRows.end()) fail("Hugging Face has no name for {}", parameter.name());
  const std::string block = parameter.layer == kNoLayer
                                ? ""
                                : fmt::format("{}{}.", hf_blocks_name(arch), parameter.layer);
  const char* body = is_gpt2 ? "transformer." : "model.";
  return {parameter.role == Role::kHead ? "" : body,
          fmt::format("{}{}.{}", block, is_gpt2 ? row->gpt2 : row->llama, parameter.kind()),
          is_gpt2 && parameter.is_block_matrix()};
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
