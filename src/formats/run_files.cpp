#include "formats/run_files.h"

#include "core/parse.h"

namespace kiln {
namespace {

constexpr int kFormatVersion = 1;

void check_version(const ParsedJson& json, const MappedFile& file) {
  if (json.at("version") != kFormatVersion) {
    reject("{} has version {}, and this kiln reads {}; use a newer kiln", file.name(),
           excerpt(json.at("version")), kFormatVersion);
  }
}

}  // namespace

RunSettings RunSettings::from_json(const ParsedJson& json) {
  RunSettings settings;
  json.at("flags").get_to(settings.flags);
  json.at("facts").get_to(settings.facts);
  return settings;
}

void write_run_settings(const RunSettings& settings, const Path& run) {
  Json json{{"format", "kiln-run"}, {"version", kFormatVersion}};
  json.update(settings.to_json());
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
  const ParsedJson json = ParsedJson::parse(file.text(), nullptr, false);
  if (json.contains("version")) check_version(json, file);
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
