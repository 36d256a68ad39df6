#include "formats/hub_dataset.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "data/records.h"
#include "formats/hub.h"
#include "system/log.h"
#include "tokenizer/regex.h"

namespace kiln {
namespace {

using Names = std::vector<std::string>;
using Splits = std::map<std::string, Names>;

struct DatasetSpec {
  HubRepo repo;
  std::string path{};
  Names choices{};  ///< A config, a split, or both.
};

std::optional<DatasetSpec> parse_spec(const std::string& spec) {
  constexpr std::string_view kPrefix = "hf://datasets/";
  if (!spec.starts_with(kPrefix)) return std::nullopt;
  const std::string rest = spec.substr(kPrefix.size());
  const std::size_t end = rest.find_first_of("/:", rest.find('/') + 1);
  const std::optional<HubRepo> repo = HubRepo::dataset_named(rest.substr(0, end));
  if (!repo) return std::nullopt;
  DatasetSpec parsed{*repo};
  if (end != std::string::npos && rest[end] == '/') parsed.path = rest.substr(end + 1);
  for (std::size_t at = end; at != std::string::npos && rest[at] == ':';
       at = rest.find(':', at + 1))
    parsed.choices.push_back(rest.substr(at + 1, rest.find(':', at + 1) - at - 1));
  return parsed;
}

bool is_hidden(const std::string& file) {
  return std::ranges::any_of(Path(file), [](const Path& part) {
    return part.native().starts_with('.') || part.native().starts_with("__");
  });
}

bool is_description(const std::string& file) {
  static const std::set<Path> names{"README.md",          "config.json",       "dataset_info.json",
                                    "dataset_infos.json", "dataset_dict.json", "state.json"};
  return names.contains(Path(file).filename());
}

/// As a shell's glob, in which `**` stands for any number of folders.
bool matches_glob(const std::string& pattern, const std::string& file) {
  const std::size_t deep = pattern.find("**");
  if (deep == std::string::npos) return fnmatch(pattern.c_str(), file.c_str(), FNM_PATHNAME) == 0;
  const bool may_be_none = pattern.compare(deep, 3, "**/") == 0;
  return fnmatch(pattern.c_str(), file.c_str(), 0) == 0 ||
         (may_be_none &&
          fnmatch(std::string(pattern).erase(deep, 3).c_str(), file.c_str(), FNM_PATHNAME) == 0);
}

Names matching(const Names& files, const std::string& pattern) {
  Names found;
  std::ranges::copy_if(files, std::back_inserter(found), [&](const std::string& file) {
    return file == pattern ||
           (!is_hidden(file) && !is_description(file) && matches_glob(pattern, file));
  });
  return found;
}

/// The data under a folder. Many data sets have the same records in two formats, so only the files
/// of one count: the commonest, as in Hugging Face's own library.
Names data_under(const Names& files, const std::string& folder) {
  static const Regex compressed(R"(\.(gz|zst|bz2|xz|zip)$)");
  Names most;
  for (const char* extension : {".parquet", ".arrow", ".jsonl", ".json", ".csv", ".tsv", ".txt"}) {
    Names found;
    std::ranges::copy_if(files, std::back_inserter(found), [&](const std::string& file) {
      const Path name = compressed.occurs_in(file) ? Path(file).stem() : Path(file);
      return file.starts_with(folder) && name.extension() == extension && !is_hidden(file) &&
             !is_description(file);
    });
    if (found.size() > most.size()) most = std::move(found);
  }
  return most;
}

/// The split that a file's or its folder's name gives, or "".
std::string split_by_name(const std::string& file) {
  static const Regex sharded(R"(^data/\K\w+(?=-[0-9]{5}-of-[0-9]{5}))");
  if (const auto match = Regex::Matches(sharded, file).next())
    return file.substr(match->begin, match->end - match->begin);
  const auto word = [](const char* words) {
    return Regex(fmt::format("(^|[-._ 0-9/])({})[-._ 0-9/]", words));
  };
  static const std::array<std::pair<const char*, Regex>, 3> kinds{
      {{"train", word("train|training")},
       {"validation", word("validation|valid|dev|val")},
       {"test", word("test|testing|eval|evaluation")}}};
  std::string split;
  for (const auto& [name, regex] : kinds) {
    if (!regex.occurs_in(file)) continue;
    if (!split.empty())
      reject("{} could be of the split {} or {}; name the files with /PATH", file, split, name);
    split = name;
  }
  return split;
}

Splits splits_by_names(const Names& files, const std::string& folder) {
  Splits splits;
  for (const std::string& file : files) {
    if (file.starts_with(folder)) splits[split_by_name(file.substr(folder.size()))].push_back(file);
  }
  for (auto& [name, own] : splits) own = data_under(own, folder);
  std::erase_if(splits, [](const auto& split) { return split.second.empty(); });
  // Files that name no split are the training data only if none does.
  auto unnamed = splits.extract("");
  return splits.empty() && unnamed ? Splits{{"train", unnamed.mapped()}} : splits;
}

ParsedJson as_list(const ParsedJson& value) {
  return value.is_array() ? value : ParsedJson::array({value});
}

Splits splits_of(const ParsedJson& config, const Names& files) {
  for (const char* option : {"field", "names", "column_names", "header", "skiprows", "filters"}) {
    if (config.contains(option))
      reject(
          "its card reads its files with the option {}, which kiln lacks; /PATH reads them as they "
          "are",
          option);
  }
  const std::string own = config.value("data_dir", "");
  const std::string folder =
      own.empty() || own == "." ? "" : (Path(own) / "").lexically_normal().string();
  if (!config.contains("data_files")) return splits_by_names(files, folder);
  Splits splits;
  for (const ParsedJson& entry : as_list(config["data_files"])) {
    Names& split = splits[entry.is_object() ? entry.at("split").get<std::string>() : "train"];
    for (const ParsedJson& pattern : as_list(entry.is_object() ? entry.at("path") : entry))
      std::ranges::copy(
          matching(files, Path(folder + pattern.get<std::string>()).lexically_normal()),
          std::back_inserter(split));
  }
  return splits;
}

/// Takes the config's name out of `choices`, if it is there.
ParsedJson chosen_config(const ParsedJson& configs, Names& choices) {
  Names names;
  for (const ParsedJson& config : configs) names.push_back(config.value("config_name", "default"));
  if (const auto named = choices.empty() ? names.end() : std::ranges::find(names, choices[0]);
      named != names.end()) {
    choices.erase(choices.begin());
    return configs[named - names.begin()];
  }
  if (choices.size() > 1)
    reject("it has no config {}, only {}", choices[0],
           names.empty() ? "its splits" : quoted_names(names));
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names.size() == 1 || names[i] == "default" || configs[i].value("default", false))
      return configs[i];
  }
  if (!names.empty())
    reject("it has the configs {}; put one after its name, as in :{}", quoted_names(names),
           names[0]);
  return ParsedJson::object();
}

Names chosen_files(DatasetSpec spec) {
  const ParsedJson contents = spec.repo.contents();
  Names files = contents.at("files");
  std::ranges::sort(files);
  if (!spec.path.empty()) {
    const Names found = matching(files, spec.path);
    return found.empty() ? data_under(files, (Path(spec.path) / "").string()) : found;
  }
  const Splits splits =
      splits_of(chosen_config(as_list(contents.at("configs")), spec.choices), files);
  if (spec.choices.size() > 1) reject("expected at most :CONFIG:SPLIT after its name");
  if (splits.empty()) return {};
  Names names;
  for (const auto& split : splits) names.push_back(split.first);
  const std::string name = spec.choices.empty() ? "train" : spec.choices[0];
  if (!splits.contains(name))
    reject("it has no split {}, only {}; put one after its name, as in :{}", name,
           quoted_names(names), names[0]);
  if (spec.choices.empty() && splits.size() > 1)
    notice_once(fmt::format("{} has the splits {}, and this reads train", spec.repo.id(),
                            quoted_names(names)));
  return splits.at(name);
}

}  // namespace

std::optional<std::string> hub_dataset_id(const std::string& spec) {
  const std::optional<DatasetSpec> parsed = parse_spec(spec);
  return parsed ? std::optional(parsed->repo.id()) : std::nullopt;
}

std::vector<Path> hub_dataset_files(const std::string& spec) try {
  const std::optional<DatasetSpec> parsed = parse_spec(spec);
  if (!parsed) reject("expected hf://datasets/OWNER/NAME, and then :SPLIT or /PATH if you like");
  std::vector<Path> files;
  for (const std::string& name : chosen_files(*parsed)) files.push_back(parsed->repo.get(name));
  if (files.empty()) reject("no file of data matches; kiln does not run a data set's script");
  return files;
} catch (const InputError& error) {
  reject("{}: {}", spec, error.what());
} catch (const ParsedJson::exception& error) {
  reject_json("the card of " + spec, error);
}

}  // namespace kiln
