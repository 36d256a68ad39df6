#include "formats/checkpoint.h"

#include <ranges>
#include <set>

#include "core/parse.h"
#include "data/paths.h"
#include "formats/hf_model.h"
#include "formats/hf_names.h"
#include "formats/peft.h"
#include "model/weights.h"
#include "ops/outlier_check.h"
#include "system/json.h"
#include "system/log.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;
using Part = Snapshot::Part;

constexpr int kFormatVersion = 1;
constexpr std::string_view kStepPrefix = "step_";
constexpr const char* kStateName = "training_state.json";
constexpr const char* kOptimizerName = "optimizer.safetensors";

/// A tensor's name in the optimizer's file.
std::string key_of(Part part, const Parameter& parameter, Architecture arch) {
  constexpr std::array kPrefixes{"", "m.", "v.", "rounded."};
  return kPrefixes.at(static_cast<std::size_t>(part)) + hf_name(parameter, arch).name;
}

void write_folder(const Path& folder, const std::function<void(const Path&)>& fill) {
  reject_if_taken(folder);
  Path whole = fs::weakly_canonical(fs::absolute(folder));
  if (!whole.has_filename()) whole = whole.parent_path();
  const Path partial = partial_name(whole);
  try {
    fill(partial);
    fs::rename(partial, whole);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw;
  }
  sync_to_disk(whole.parent_path());
}

void write_model_files(const WeightSource& weights, const Tokenizer& tokenizer,
                       const Path& folder) {
  write_hf_model(
      weights,
      {tokenizer.bos_token().value_or(tokenizer.document_start()), tokenizer.end_of_text()},
      folder);
  tokenizer.save(folder);
}

void write_trained_files(const WeightSource& weights, const AdapterBase& base,
                         const Tokenizer& tokenizer, const Path& folder) {
  if (weights.config.lora) {
    write_peft_adapter(weights, base, folder);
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
      tensors.push_back({key_of(part, parameter, snapshot.config().arch), parameter.shape,
                         [&, part] { return snapshot.read(part, parameter); },
                         part == Part::kRounded ? DType::kBF16 : snapshot.moment_dtype});
    }
  }
  write_safetensors(tensors, path);
}

/// "CRC-32 SIZE NAME"
std::string checksum_line(const Path& path) {
  constexpr std::size_t kPiece = 4 << 20;
  const MappedFile file(path);
  uint32_t sum = 0;
  for (std::size_t first = 0; first < file.text().size(); first += kPiece) {
    sum = crc32_of(file.text().substr(first, kPiece), sum);
    file.release_pages();
  }
  return fmt::format("{:08x} {} {}", sum, file.size(), path.filename().string());
}

void write_checksums(const Path& folder) {
  std::string lines;
  for (const Path& path : std::set<Path>(fs::directory_iterator(folder), {}))
    lines += checksum_line(path) + "\n";
  write_file(folder / kChecksumsName, lines);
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
  const std::string source = folder / kStateName;
  if (state.at("version") != kFormatVersion) {
    reject("{} has version {}, and this kiln reads {}; use a newer kiln", source,
           excerpt(state.at("version")), kFormatVersion);
  }
  const WeightSource model =
      is_adapter_folder(folder) ? open_own_adapter(folder, base) : open_hf_model(folder);
  const Architecture arch = model.config.arch;
  const auto optimizer = std::make_shared<SafetensorsReader>(std::vector{folder / kOptimizerName});
  const ParameterTable table(model.config);
  Snapshot snapshot{
      .table = table,
      .steps = whole_number(state.at("step"), 1, int64_t{1} << 40, source, "step"),
      .has_rounded =
          std::ranges::any_of(table.parameters,
                              [&](const Parameter& parameter) {
                                return optimizer->contains(key_of(Part::kRounded, parameter, arch));
                              }),
      .read =
          [=](Part part, const Parameter& parameter) {
            return part == Part::kMaster
                       ? model.read(parameter)
                       : optimizer->read(key_of(part, parameter, arch), parameter.shape);
          },
      .hf_config = model.hf_config,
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

}  // namespace

void write_model_folder(const WeightSource& weights, const Tokenizer& tokenizer,
                        const Path& folder) {
  write_folder(folder,
               [&](const Path& partial) { write_model_files(weights, tokenizer, partial); });
}

void write_checkpoint(const Checkpoint& checkpoint, const Tokenizer& tokenizer,
                      const Path& folder) {
  const Snapshot& snapshot = checkpoint.snapshot;
  write_folder(folder, [&](const Path& partial) {
    write_trained_files(snapshot.weights(), checkpoint.base, tokenizer, partial);
    write_optimizer(snapshot, partial / kOptimizerName);
    write_file(
        partial / kStateName,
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

Checkpoint read_checkpoint(const Path& folder) {
  const MappedFile file(folder / kStateName);
  return read_json_object(file.text(), file.name(), [&](const ParsedJson& state) {
    const AdapterBase base =
        is_adapter_folder(folder)
            ? AdapterBase::read(folder, read_peft_config(folder / kAdapterConfigName).base)
            : AdapterBase();
    return Checkpoint{snapshot_from(state, folder, base), state.at("notes").dump(), base};
  });
}

std::optional<std::string> damage_in(const Path& folder, Need need) {
  if (need == Need::kModel && !fs::exists(folder / kChecksumsName)) return std::nullopt;
  const std::set<std::string> of_training{kStateName, kOptimizerName};
  std::set<std::string> unlisted{kHfConfigName, kHfWeightsName};
  try {
    const MappedFile list(folder / kChecksumsName);
    // The list decides what the folder is, and not a file that someone has put beside it.
    if (list.text().find(kAdapterConfigName) != std::string_view::npos)
      unlisted = {kAdapterConfigName, kAdapterWeightsName, kAdapterBaseName};
    if (need == Need::kTrainingState) unlisted.insert(of_training.begin(), of_training.end());
    for (std::string_view rest = list.text(); !rest.empty();) {
      const std::string_view line = take_line(rest);
      const std::string name = Path(line.substr(line.rfind(' ') + 1)).filename();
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
  return numbered_entries(run, kStepPrefix);
}

std::optional<Path> newest_whole_checkpoint(const Path& run, Need need) {
  const std::map<int64_t, Path> all = checkpoints_in(run);
  for (const auto& [step, folder] : std::views::reverse(all)) {
    const std::optional<std::string> damage = damage_in(folder, need);
    if (!damage) return folder;
    log_line(fmt::format("kiln: warning: passing over {}, which is damaged: {}", folder.string(),
                         *damage));
  }
  if (!all.empty()) reject("{}: all of its checkpoints are damaged", run.string());
  return std::nullopt;
}

}  // namespace kiln
