#include "formats/checkpoint.h"

#include <algorithm>
#include <set>

#include "core/parse.h"
#include "data/paths.h"
#include "formats/best_model.h"
#include "formats/hf_model.h"
#include "formats/hf_names.h"
#include "formats/peft.h"
#include "formats/run_files.h"
#include "model/weights.h"
#include "ops/outlier_check.h"
#include "system/json.h"
#include "system/log.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;
using Part = Snapshot::Part;

constexpr int kFormatVersion = 1;

/// A tensor's name in the optimizer's file.
std::string key_of(Part part, const Parameter& parameter, const Family& family) {
  constexpr std::array kPrefixes{"", "m.", "v.", "rounded."};
  return kPrefixes.at(static_cast<std::size_t>(part)) + hf_name(parameter, family).name;
}

void write_model_files(const WeightSource& weights, const Tokenizer& tokenizer, const Path& folder,
                       std::optional<HfDtype> dtype = {}) {
  std::optional<BoundaryTokens> tokens;
  // A tokenizer of bare ids only guesses at these tokens, so the model's own config knows better.
  if (tokenizer.has_token_bytes() || weights.hf_config.empty())
    tokens = {tokenizer.bos_token().value_or(tokenizer.document_start()), tokenizer.end_of_text()};
  write_hf_model(weights, tokens, folder, dtype);
  tokenizer.save(folder);
}

void write_trained_files(const WeightSource& weights, const AdapterBase& base,
                         const Tokenizer& tokenizer, const Path& folder) {
  if (weights.config.lora) {
    write_peft_adapter(weights, base.kept_in(folder.parent_path()), folder);
    tokenizer.save(folder);
  } else {
    write_model_files(weights, tokenizer, folder);
  }
}

void write_optimizer(const Snapshot& snapshot, const Path& path) {
  std::vector<LazyTensor> tensors;
  for (const Part part : snapshot.parts()) {
    for (const Parameter& parameter : snapshot.table.parameters) {
      if (part == Part::kMaster || !parameter.trainable) continue;
      const bool is_bf16 = part == Part::kRounded || snapshot.moment_dtype == DType::kBF16;
      tensors.push_back({key_of(part, parameter, *snapshot.config().family), parameter.shape,
                         [&, part] { return snapshot.read(part, parameter); },
                         is_bf16 ? HfDtype::kBf16 : HfDtype::kF32});
    }
  }
  write_safetensors(tensors, path);
}

/// The stored amax histories, in the order of the table's modules. None if some module has none.
std::vector<float> amax_history_from(const ParsedJson& state, const ParameterTable& table,
                                     const std::string& source) {
  const auto stored = state.value("fp8_peaks", std::vector<float>());
  auto names = state.value("fp8_modules", std::vector<std::string>());
  // A file with no names has these six for each of GPT-2's blocks.
  for (int64_t layer = 0; !state.contains("fp8_modules") && layer < table.config.layers; ++layer) {
    for (const char* module : {"norm1", "qkv", "proj", "norm2", "up", "down"})
      names.push_back(module_name(layer, module));
  }
  if (stored.empty()) return {};
  if (stored.size() != names.size() * Fp8State::kSites)
    reject("{}: fp8_peaks has {} values, expected {}", source, stored.size(),
           names.size() * Fp8State::kSites);
  std::vector<float> history;
  for (const std::string& name : table.fp8_modules()) {
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) return {};
    std::copy_n(stored.begin() + (found - names.begin()) * Fp8State::kSites, Fp8State::kSites,
                std::back_inserter(history));
  }
  return history;
}

/// Only the parameters that train can be read from it.
WeightSource open_own_adapter(const Path& folder, const AdapterBase& base) {
  const std::optional<Config> config = parse_config(base.shape, kGpt2Vocab);
  if (!config)
    reject("{}: it does not give its base's shape", (folder / kAdapterBaseName).string());
  const auto adapter = std::make_shared<StoredAdapter>(folder, *config);
  return {adapter->config(),
          [adapter](const Parameter& parameter) { return adapter->read(parameter); }};
}

Snapshot snapshot_from(const ParsedJson& state, const Path& folder, const AdapterBase& base) {
  const std::string source = folder / kTrainingStateName;
  if (state.at("version") != kFormatVersion) {
    reject("{} has version {}, and this kiln reads {}; use a newer kiln", source,
           excerpt(state.at("version")), kFormatVersion);
  }
  const WeightSource model = is_adapter_folder(folder) ? open_own_adapter(folder, base)
                                                       : open_hf_model(folder, Context::kAsWritten);
  const Family* family = model.config.family;
  const auto optimizer = std::make_shared<SafetensorsReader>(std::vector{folder / kOptimizerName});
  const ParameterTable table(model.config);
  Snapshot snapshot{
      .table = table,
      .steps = whole_number(state.at("step"), 1, int64_t{1} << 40, source, "step"),
      .has_rounded = std::ranges::any_of(table.parameters,
                                         [&](const Parameter& parameter) {
                                           return optimizer->contains(
                                               key_of(Part::kRounded, parameter, *family));
                                         }),
      .read =
          [=](Part part, const Parameter& parameter) {
            return part == Part::kMaster
                       ? model.read(parameter)
                       : optimizer->read(key_of(part, parameter, *family), parameter.shape);
          },
      .hf_config = model.hf_config,
      .others = model.others,
      .windows = state.at("windows").get<std::vector<float>>(),
      .window_count = static_cast<int32_t>(
          whole_number(state.at("seen"), 0, 2 * kOutlierWindow, source, "seen")),
      .amax_history = amax_history_from(state, table, source)};
  if (snapshot.windows.size() != 2 * kOutlierWindow) {
    reject("{}: windows has {} values, expected {}", source, snapshot.windows.size(),
           2 * kOutlierWindow);
  }
  return snapshot;
}

/// Returns the length of the run's schedule. No checkpoint lies beyond it, whatever a folder's
/// name.
int64_t last_step_of(const Path& run) {
  try {
    const std::vector<std::string> steps = read_run_settings(run).flags["--steps"];
    return parse_exactly<int64_t>(steps.empty() ? "" : steps[0]).value_or(INT64_MAX);
  } catch (const InputError&) {
    return INT64_MAX;
  }
}

}  // namespace

void write_model_folder(const WeightSource& weights, const Tokenizer& tokenizer, const Path& folder,
                        HfDtype dtype, const NamedTexts& files) {
  write_folder(folder, [&](const Path& partial) {
    write_model_files(weights, tokenizer, partial, dtype);
    for (const auto& [name, text] : files) write_file(partial / name, text);
  });
}

void write_checkpoint(const Checkpoint& checkpoint, const Tokenizer& tokenizer,
                      const Path& folder) {
  const Snapshot& snapshot = checkpoint.snapshot;
  write_folder(folder, [&](const Path& partial) {
    write_trained_files(snapshot.weights(), checkpoint.base, tokenizer, partial);
    write_optimizer(snapshot, partial / kOptimizerName);
    write_file(
        partial / kTrainingStateName,
        to_line({{"format", "kiln-checkpoint"},
                 {"version", kFormatVersion},
                 {"step", snapshot.steps},
                 {"notes", Json::parse(checkpoint.notes)},
                 {"seen", snapshot.window_count},
                 {"windows", snapshot.windows},
                 {"fp8_peaks", snapshot.amax_history},
                 {"fp8_modules", snapshot.amax_history.empty() ? std::vector<std::string>()
                                                               : snapshot.table.fp8_modules()}}) +
            "\n");
    write_checksums(partial);
  });
}

void write_model_copy(const WeightSource& weights, const AdapterBase& base,
                      const Tokenizer& tokenizer, const NamedTexts& files, const Path& folder) {
  write_folder(folder, [&](const Path& partial) {
    write_trained_files(weights, base, tokenizer, partial);
    for (const auto& [name, text] : files) write_file(partial / name, text);
    write_checksums(partial);
  });
}

void link_model_copy(const Path& source, const WeightSource& weights, const Tokenizer& tokenizer,
                     const Path& folder) {
  try {
    write_folder(folder, [&](const Path& partial) {
      std::string list;
      for (const auto& [name, line] : read_checksums(source)) {
        if (name == kTrainingStateName || name == kOptimizerName || name == kBestName) continue;
        fs::create_hard_link(source / name, partial / name);
        list += line + "\n";
      }
      write_file(partial / kChecksumsName, list);
    });
  } catch (const std::exception&) {
    write_model_copy(weights, {}, tokenizer, {}, folder);
  }
}

Checkpoint read_checkpoint(const Path& folder) {
  const MappedFile file(folder / kTrainingStateName);
  return read_json_object(file.text(), file.name(), [&](const ParsedJson& state) {
    const AdapterBase base = is_adapter_folder(folder)
                                 ? AdapterBase::read(folder, base_named_by(folder))
                                 : AdapterBase();
    return Checkpoint{snapshot_from(state, folder, base), state.at("notes").dump(), base};
  });
}

std::optional<std::string> damage_in(const Path& folder, Need need) {
  if (need == Need::kModel && !fs::exists(folder / kChecksumsName)) return std::nullopt;
  const std::set<std::string> of_training{kTrainingStateName, kOptimizerName};
  std::set<std::string> unlisted{kHfConfigName, kHfWeightsName};
  try {
    const std::map<std::string, std::string> lines = read_checksums(folder);
    // The list decides what the folder is, and not a file that someone has put beside it.
    if (lines.contains(kAdapterConfigName))
      unlisted = {kAdapterConfigName, kAdapterWeightsName, kAdapterBaseName};
    if (need == Need::kTrainingState) unlisted.insert(of_training.begin(), of_training.end());
    for (const auto& [name, line] : lines) {
      unlisted.erase(name);
      if (need == Need::kModel && of_training.contains(name)) continue;
      if (const std::string found = checksum_line(folder / name); found != line) {
        return fmt::format("expected the checksum and size '{}', found '{}'", escaped(line), found);
      }
    }
  } catch (const InputError& error) {
    return error.what();
  }
  if (unlisted.empty()) return std::nullopt;
  return fmt::format("{} does not list {}", kChecksumsName, *unlisted.begin());
}

Path checkpoint_path(const Path& run, int64_t steps) {
  return run / fmt::format("{}{:08}", kStepPrefix, steps);
}

std::map<int64_t, Path> checkpoints_in(const Path& run) {
  std::map<int64_t, Path> all = numbered_entries(run, kStepPrefix);
  std::erase_if(all, [](const auto& entry) {
    const auto exists = [&](const char* name) {
      return status_of(entry.second / name).has_value();
    };
    const std::array names{kHfConfigName, kAdapterConfigName, kTrainingStateName, kChecksumsName};
    // One that a live run has just removed stays in the list, so that the caller looks again.
    return std::ranges::none_of(names, exists) && fs::exists(fs::symlink_status(entry.second));
  });
  return all;
}

std::optional<Path> newest_whole_checkpoint(const Path& run, Need need) {
  const auto list = [&] {
    std::map<int64_t, Path> all = checkpoints_in(run);
    if (need == Need::kModel) all.erase(all.upper_bound(last_step_of(run)), all.end());
    return all;
  };
  std::map<int64_t, Path> left = list();
  if (left.empty()) return std::nullopt;
  while (!left.empty()) {
    Path folder = left.extract(std::prev(left.end())).mapped();
    const std::optional<std::string> damage = damage_in(folder, need);
    if (!fs::exists(fs::symlink_status(folder))) {
      left = list();  // A live run has removed the folder, and so has a newer one.
      continue;
    }
    if (!damage) return folder;
    notice_once(
        fmt::format("warning: passing over {}, which is damaged: {}", folder.string(), *damage));
  }
  reject("{}: all of its checkpoints are damaged", run.string());
}

}  // namespace kiln
