#include "formats/run_files.h"

#include <algorithm>

#include "core/parse.h"
#include "system/utf8.h"

namespace kiln {
namespace {

constexpr int kFormatVersion = 1;

void check_version(const ParsedJson& json, const MappedFile& file) {
  if (json.at("version") != kFormatVersion) {
    reject("{} has version {}, and this kiln reads {}; use a newer kiln", file.name(),
           excerpt(json.at("version")), kFormatVersion);
  }
}

/// JSON's strings are Unicode, and a path is any bytes. This gives the bytes of each flag that has
/// a value which is not UTF-8.
Json bytes_of_flags(const RunSettings& settings) {
  Json json = Json::object();
  for (const auto& [flag, values] : settings.flags) {
    const auto is_utf8 = [](const std::string& value) {
      return text_length(value) == value.size();
    };
    if (std::all_of(values.begin(), values.end(), is_utf8)) continue;
    for (const std::string& value : values)
      json[flag].push_back(std::vector<uint8_t>(value.begin(), value.end()));
  }
  return json;
}

}  // namespace

Json RunSettings::to_json() const {
  Json json{
      {"flags", flags}, {"facts", facts}, {"data_rules", data_rules.version}, {"reading", reading}};
  if (Json bytes = bytes_of_flags(*this); !bytes.empty()) json["flag_bytes"] = std::move(bytes);
  if (!early_stops.empty()) json["early_stops"] = early_stops;
  if (rewarm.steps > 0)
    json["rewarm"] = {{"start", rewarm.start}, {"steps", rewarm.steps}, {"from", rewarm.from}};
  return json;
}

RunSettings RunSettings::from_json(const ParsedJson& json) {
  RunSettings settings;
  json.at("flags").get_to(settings.flags);
  json.at("facts").get_to(settings.facts);
  const ParsedJson exact = json.value("flag_bytes", ParsedJson::object());
  for (const auto& [flag, values] : exact.items()) {
    settings.flags[flag].clear();
    for (const ParsedJson& value : values) {
      std::string& text = settings.flags[flag].emplace_back();
      for (const ParsedJson& byte : value)
        text +=
            static_cast<char>(whole_number(byte, 1, UINT8_MAX, "the run", "a byte in flag_bytes"));
    }
  }
  const int64_t rules =
      whole_number(json.value("data_rules", ParsedJson(1)), 1, INT32_MAX, "the run", "data_rules");
  if (rules > DataRules::kLatest) {
    reject(
        "the run reads its data by the rules of version {}, and this kiln knows them up to {}; use "
        "a newer kiln",
        rules, DataRules::kLatest);
  }
  settings.data_rules = DataRules::of_version(rules);
  settings.reading =
      whole_number(json.value("reading", ParsedJson(1)), 1, INT32_MAX, "the run", "reading");
  for (const ParsedJson& step : json.value("early_stops", ParsedJson::array()))
    settings.early_stops.insert(whole_number(step, 1, INT64_MAX, "the run", "an early stop"));
  if (const auto rewarm = json.find("rewarm"); rewarm != json.end()) {
    const auto count = [&](const char* key) {
      return whole_number(rewarm->at(key), 1, int64_t{1} << 40, "the run's rewarm", key);
    };
    settings.rewarm = {count("start"), count("steps"), rewarm->at("from").get<double>()};
  }
  return settings;
}

void write_run_settings(const RunSettings& settings, const Path& run) {
  Json json{{"format", "kiln-run"}, {"version", kFormatVersion}};
  json.update(settings.to_json());
  if (!settings.held_out.empty()) json["held_out"] = settings.held_out;
  write_file(run / kRunName, to_lines(json));
}

RunSettings read_run_settings(const Path& run) {
  const MappedFile file(run / kRunName);
  return read_json_object(file.text(), file.name(), [&](const ParsedJson& json) {
    check_version(json, file);
    return RunSettings::from_json(json);
  });
}

void check_run_version(const Path& run) {
  const MappedFile file(run / kRunName);
  ParsedJson json;
  try {
    json = parse_json_object(file.text(), file.name());
  } catch (const InputError&) {
    return;
  }
  if (json.contains("version")) check_version(json, file);
}

std::optional<RunSettings> settings_of_run(const Path& folder) try {
  if (folder.empty()) return std::nullopt;
  const bool is_best = status_of(folder / "best.json").has_value();
  const Path path = is_best ? folder / ".." / kRunName : folder / "training_state.json";
  if (!status_of(path)) return std::nullopt;
  const MappedFile file(path);
  return read_json_object(file.text(), file.name(), [&](const ParsedJson& json) {
    return RunSettings::from_json(is_best ? json : json.at("notes"));
  });
} catch (const InputError&) {
  return std::nullopt;
}

std::string flag_of_run(const Path& folder, const std::string& flag) {
  const std::vector<std::string> values =
      settings_of_run(folder).value_or(RunSettings()).flags[flag];
  return values.empty() ? "" : values[0];
}

void for_each_logged_step(const Path& log,
                          const std::function<void(const ParsedJson&, std::string_view)>& body) {
  if (!std::filesystem::exists(log)) return;
  const MappedFile file(log);
  uint64_t last = 0;
  for (std::string_view rest = file.text(); !rest.empty();) {
    const std::string_view line = take_line(rest);
    const ParsedJson json = ParsedJson::parse(line, nullptr, false);
    const auto step = json.find("step");
    if (step == json.end() || !step->is_number_unsigned() || step->get<uint64_t>() <= last)
      continue;
    last = step->get<uint64_t>();
    body(json, line);
  }
}

}  // namespace kiln
