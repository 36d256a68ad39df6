#include "report/run.h"

#include <fmt/format.h>

#include <cfloat>
#include <cmath>

#include "core/parse.h"
#include "formats/run_files.h"

namespace kiln::report {
namespace {

std::string text_in(const ParsedJson& line, const char* key) {
  return line.contains(key) && line[key].is_string() ? line[key].get<std::string>() : "";
}

}  // namespace

Run::Run(const Path& folder) : name(folder) {
  if (!std::filesystem::exists(folder / kMetricsName))
    reject("{} is not a run directory: it has no {}", name, kMetricsName);
  for_each_logged_step(folder / kMetricsName, [&](const ParsedJson& line, std::string_view) {
    steps = line["step"];
    skipped += line.contains("skipped") ? 1 : 0;
    if (has_number(line, kLossBeforeKey) && std::abs(line[kLossBeforeKey].get<double>()) <= FLT_MAX)
      metrics["val_loss"].push_back({0, line[kLossBeforeKey]});
    for (const auto& [field, value] : line.items()) {
      if (value.is_number() && std::abs(value.get<double>()) <= FLT_MAX)
        metrics[field].push_back({static_cast<double>(steps), value});
    }
  });
  if (steps == 0) reject("{} has no steps", (folder / kMetricsName).string());
  for_each_logged_step(folder / kSamplesName, [&](const ParsedJson& line, std::string_view) {
    const std::string text = text_in(line, "text");
    const std::string prompt = text_in(line, "prompt");
    const std::size_t end = text.starts_with(prompt) ? prompt.size() : 0;
    if (!text.empty())
      samples[line["step"].get<uint64_t>()] = {text.substr(0, end), text.substr(end),
                                               text_in(line, "expected")};
  });
  if (!std::filesystem::exists(folder / kRunName)) return;
  const RunSettings stored = read_run_settings(folder);
  settings = stored.facts;
  for (const auto& [flag, values] : stored.flags)
    settings[flag] = fmt::format("{}", fmt::join(values, " "));
}

std::vector<Point> Run::by_tokens(const std::string& field) const {
  const auto stored = settings.find("--tokens-per-step");
  const int64_t tokens =
      stored == settings.end() ? 0 : parse_exactly<int64_t>(stored->second).value_or(0);
  if (tokens <= 0) reject("--x tokens: {} has no {} that gives a step's tokens", name, kRunName);
  std::vector<Point> result = points(field);
  for (Point& point : result) point.x *= static_cast<double>(tokens);
  return result;
}

std::vector<Point> Run::by_time(const std::string& field, double unit) const {
  const std::vector<Point> durations = points("ms");
  if (durations.empty()) reject("--x time: {} has not logged how long its steps took", name);
  std::vector<Point> result = points(field);
  auto next = durations.begin();
  double milliseconds = 0;
  for (Point& point : result) {
    for (; next != durations.end() && next->x <= point.x; ++next)
      milliseconds += std::max(next->y, 0.0);
    point.x = milliseconds / 1000 / unit;
  }
  return result;
}

double Run::seconds() const {
  double milliseconds = 0;
  for (const Point& point : points("ms")) milliseconds += point.y;
  return milliseconds / 1000;
}

}  // namespace kiln::report
