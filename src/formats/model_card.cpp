#include "formats/model_card.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/parse.h"
#include "formats/hub.h"
#include "formats/hub_dataset.h"
#include "formats/run_files.h"

namespace kiln {
namespace {

/// A run's files may come from a stranger, so only plain words and numbers reach the card.
bool is_plain_value(const std::string& value) {
  return !value.empty() &&
         value.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.+-") == std::string::npos;
}

class Card {
 public:
  Card(RunSettings run, const Path& folder)
      : run_(std::move(run)), folder_(std::filesystem::canonical(folder)) {
    const std::string name = folder_.filename();
    step_ = parse_exactly<int64_t>(name.substr(name.find('_') + 1)).value_or(0);
    // A relative path can look like an id, so the cache must know it.
    if (const std::optional<HubRepo> hub = HubRepo::named(first("--model"));
        hub && hub->is_cached())
      base_ = hub->id();
    for (const std::string& spec : values("--data")) {
      if (const std::optional<std::string> id = hub_dataset_id(spec)) datasets_.insert(*id);
    }
  }

  [[nodiscard]] std::string front_matter(CardFor kind) const {
    std::string text =
        fmt::format("---\nlibrary_name: {}\npipeline_tag: text-generation\ntags: {}\n",
                    kind == CardFor::kAdapter ? "peft" : "transformers",
                    to_line(Json::array({"kiln", objective()})));
    if (!base_.empty()) text += fmt::format("base_model: {}\n", to_line(base_));
    if (!datasets_.empty()) text += fmt::format("datasets: {}\n", to_line(datasets_));
    return text + "---\n";
  }

  [[nodiscard]] std::string introduction(CardFor kind) const {
    const bool is_adapter = kind == CardFor::kAdapter;
    std::string text = fmt::format(
        "\n# {}{}\n\nkiln trained it with the objective `{}`{}.",
        is_adapter ? "A LoRA adapter" : "A language model",
        base_.empty() ? "" : fmt::format(" {} {}", is_adapter ? "for" : "from", base_), objective(),
        datasets_.empty() ? "" : fmt::format(", on {}", fmt::join(datasets_, " and ")));
    if (!first("--system").empty())
      text += " Its training had a system prompt, which it expects in use too.";
    return text + fmt::format(
                      "\n\n```python\nfrom {0} import {1}\n\nmodel = "
                      "{1}.from_pretrained(\"OWNER/NAME\")  # Or this folder.\n```\n",
                      is_adapter ? "peft" : "transformers",
                      is_adapter ? "AutoPeftModelForCausalLM" : "AutoModelForCausalLM");
  }

  [[nodiscard]] std::string settings() const {
    std::string rows;
    for (const char* flag :
         {"--steps", "--tokens-per-step", "--seq", "--lr", "--warmup", "--schedule", "--optimizer",
          "--weight-decay", "--beta", "--lora", "--lora-alpha", "--quantize", "--seed"}) {
      if (const std::string value = first(flag); is_plain_value(value))
        rows += fmt::format("| `{}` | {} |\n", flag, value);
    }
    return "\n## Training\n\n| Setting | Value |\n|---|---|\n" + rows;
  }

  [[nodiscard]] std::string results() const {
    std::string rows;
    for_each_logged_step(
        folder_.parent_path() / kMetricsName, [&](const ParsedJson& line, std::string_view) {
          const auto add = [&](const char* key, const char* name) {
            if (has_number(line, key))
              rows += fmt::format("| {} | {:.4f} |\n", name, line[key].get<double>());
          };
          // GRPO's loss is only its reward with a minus.
          if (objective() != "grpo") add(kLossBeforeKey, "Loss before training");
          if (line["step"] != step_) return;
          if (objective() != "grpo") add("val_loss", "Loss");
          add("val_reward", "Reward");
          add("val_accuracy", "Share ranked right");
        });
    if (rows.empty()) return "";
    return fmt::format(
        "\n## Results\n\nThis is the model of step {}, scored on data that it was {}trained "
        "on.\n\n| Measure | Value |\n|---|---|\n{}",
        step_, run_.facts.contains("validation") ? "" : "not ", rows);
  }

 private:
  [[nodiscard]] std::vector<std::string> values(const std::string& flag) const {
    return run_.flags.contains(flag) ? run_.flags.at(flag) : std::vector<std::string>();
  }
  [[nodiscard]] std::string first(const std::string& flag) const {
    return values(flag).empty() ? "" : values(flag)[0];
  }
  [[nodiscard]] std::string objective() const {
    const std::string name = first("--objective");
    return is_plain_value(name) && name != "auto" ? name : "sft";
  }

  RunSettings run_;
  Path folder_;
  int64_t step_ = 0;
  std::string base_;
  std::set<std::string> datasets_;
};

}  // namespace

NamedTexts model_card(const Path& folder, CardFor kind) {
  const std::optional<RunSettings> run = settings_of_run(folder);
  if (!run) return {};
  const Card card(*run, folder);
  return {{"README.md",
           card.front_matter(kind) + card.introduction(kind) + card.settings() + card.results()}};
}

}  // namespace kiln
