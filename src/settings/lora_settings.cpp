#include "settings/lora_settings.h"

#include "core/check.h"

namespace kiln {
namespace {

/// Takes "q_proj,v_proj" as well as "q_proj" "v_proj".
std::vector<std::string> split_at_commas(const std::vector<std::string>& values) {
  std::vector<std::string> names;
  for (const std::string& value : values) {
    for (std::size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
      end = value.find(',', start);
      names.push_back(value.substr(start, end - start));
    }
  }
  return names;
}

}  // namespace

void LoraSettings::apply_to(ModelSource& model) const {
  if (!rank) return;
  const LoraConfig attached = model.attached_lora();
  LoraConfig lora{.rank = *rank,
                  .alpha = 1,
                  .rank_stabilized = rslora || attached.rank_stabilized,
                  .dropout = static_cast<float>(dropout.value_or(0)),
                  .trains_embeddings = train_embeddings || attached.trains_embeddings,
                  .quantization = quantize};
  // By default the update is scaled by 2, whatever the rank.
  lora.alpha = alpha.value_or(attached ? attached.alpha : std::round(2 / lora.scale()));
  lora.targets = targets.empty() && attached
                     ? attached.targets
                     : lora_targets_named(targets.empty() ? std::vector<std::string>{"all"}
                                                          : split_at_commas(targets),
                                          model.config(), "--lora-targets");
  if (lora.targets == 0)
    reject("--lora: --model adapts no block, so merge it first with kiln convert");
  const bool adapts_experts =
      (lora.targets & (lora_bit("experts_up") | lora_bit("experts_down"))) != 0;
  if (adapts_experts && lora.dropout > 0)
    reject(
        "--lora-dropout: PEFT has no dropout for adapters on experts; leave it out, or leave the "
        "experts out of --lora-targets");
  if (!lora.trains_embeddings) lora.token_rows = attached.token_rows;
  model.train_adapter(lora);
}

SettingsTable table_of(LoraSettings& settings) {
  static constexpr std::array<std::string_view, 2> kQuantizationNames{"none", "nf4"};
  using enum Setting::OnResume;
  return under_heading(
      "LoRA",
      {
          Setting::number("--lora", settings.rank, {1, 4096})
              .with(kFixed)
              .says("Train adapters of this rank, and leave the model's weights frozen"),
          Setting::number("--lora-alpha", settings.alpha, {1e-6, 1e6})
              .says("The update is scaled by alpha / rank. Default: so that the scale is 2"),
          Setting::texts("--lora-targets", settings.targets)
              .says("The matrices that get an adapter, such as q_proj v_proj. Default: all"),
          Setting::number("--lora-dropout", settings.dropout, {0, 0.99})
              .says("On the adapters' inputs. Default: 0"),
          Setting::toggle("--rslora", settings.rslora)
              .with(kFixed)
              .says("Scale the update by alpha / √rank"),
          Setting::toggle("--train-embeddings", settings.train_embeddings)
              .with(kFixed)
              .says("With --lora, also train the token embedding and the head in full"),
          Setting::choice("--quantize", settings.quantize, kQuantizationNames)
              .with(kFixed)
              .says("With --lora, keep the frozen matrices in 4 bits"),
      });
}

void validate(const LoraSettings& settings) {
  if (const std::vector<std::string> names = changed_names(settings);
      !settings.rank && !names.empty())
    reject("{} needs --lora", names[0]);
}

}  // namespace kiln
