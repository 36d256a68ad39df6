#include "report/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <set>

#include "formats/run_files.h"
#include "report/chart.h"
#include "report/html.h"

namespace kiln::report {
namespace {

constexpr std::string_view kOpening = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="kiln report">
)";

constexpr std::string_view kHead =
    R"(<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --rule: #8884; --faint: #8881; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1160px; margin: 24px auto; padding: 0 16px; }
h1 { font-size: 24px; } h2 { font-size: 18px; margin-top: 32px; } h3 { font-size: 15px; margin: 16px 0 4px; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 4px 20px 4px 6px; border-bottom: 1px solid var(--rule); }
th { white-space: nowrap; } td { overflow-wrap: anywhere; min-width: 5em; }
tr.differs { background: #e69f0030; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)); gap: 16px 24px; margin-top: 24px; }
figure { margin: 0; } figcaption { font-weight: 600; }
text { font-size: 12px; fill: CanvasText; opacity: 0.75; } .grid { stroke: var(--rule); }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; }
polygon { fill: currentColor; opacity: 0.2; } circle { fill: currentColor; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: var(--faint); padding: 12px; margin: 4px 0; }
.c0 { color: #2077c4; } .c1 { color: #d55e00; } .c2 { color: #009e73; } .c3 { color: #cc79a7; }
.c4 { color: #e69f00; } .c5 { color: #56b4e9; } .c6 { color: #8c6bd1; } .c7 { color: #888; }
</style>
)";

struct Metric {
  const char *field, *title;
  bool from_zero;
};
constexpr std::array<Metric, 6> kMetrics{{{"loss", "Loss", false},
                                          {"val_loss", "Validation loss", false},
                                          {"lr", "Learning rate", true},
                                          {"grad_norm", "Gradient norm", true},
                                          {"tokens_per_s", "Throughput, in tokens/s", true},
                                          {"hellaswag", "HellaSwag accuracy", false}}};

struct Run {
  explicit Run(const Path& folder) : name(folder) {
    if (!std::filesystem::exists(folder / kMetricsName))
      reject("{} is not a run directory: it has no {}", name, kMetricsName);
    for_each_logged_step(folder / kMetricsName,
                         [&](const ParsedJson& line, std::string_view) { add_step(line); });
    if (steps == 0) reject("{} has no steps", (folder / kMetricsName).string());
    for_each_logged_step(folder / kSamplesName, [&](const ParsedJson& line, std::string_view) {
      if (line.contains("text") && line["text"].is_string())
        samples[line["step"].get<uint64_t>()] = line["text"];
    });
    if (!std::filesystem::exists(folder / kRunName)) return;
    const RunSettings stored = read_run_settings(folder);
    settings = stored.facts;
    for (const auto& [flag, values] : stored.flags)
      settings[flag] = fmt::format("{}", fmt::join(values, " "));
  }

  void add_step(const ParsedJson& line) {
    steps = line["step"];
    skipped += line.contains("skipped") ? 1 : 0;
    for (const auto& [field, value] : line.items()) {
      if (value.is_number() && std::abs(value.get<double>()) <= FLT_MAX)
        metrics[field].push_back({static_cast<double>(steps), value});
    }
  }

  [[nodiscard]] std::vector<Point> points(const std::string& field) const {
    return metrics.contains(field) ? metrics.at(field) : std::vector<Point>();
  }

  std::string name;
  uint64_t steps = 0;
  int64_t skipped = 0;
  std::map<std::string, std::vector<Point>> metrics;
  std::map<uint64_t, std::string> samples;
  std::map<std::string, std::string> settings;
};

std::string tag_of(const std::vector<Run>& runs, std::size_t index) {
  return fmt::format(R"(<span class="{}">■</span> {})", colour_class(index),
                     html_text(runs[index].name));
}

std::string summary_cells(const Run& run) {
  const auto lower = [](const Point& a, const Point& b) { return a.value < b.value; };
  const auto last = [](const std::vector<Point>& points) {
    return points.empty() ? "–" : fmt::format("{:.4f}", points.back().value);
  };
  const std::vector<Point> validation = run.points("val_loss");
  const auto best = std::min_element(validation.begin(), validation.end(), lower);
  std::vector<Point> rates = run.points("tokens_per_s");
  std::sort(rates.begin(), rates.end(), lower);
  double milliseconds = 0;
  for (const Point& point : run.points("ms")) milliseconds += point.value;
  return fmt::format(
      "<td>{}{}<td>{}<td>{}<td>{}<td>{}<td>{:.0f}:{:02.0f}", run.steps,
      run.skipped > 0 ? fmt::format(" ({} skipped)", run.skipped) : "", last(run.points("loss")),
      last(validation),
      validation.empty() ? "–" : fmt::format("{:.4f} at step {:.0f}", best->value, best->step),
      rates.empty() ? "–" : fmt::format("{:.0f}", rates[rates.size() / 2].value),
      std::floor(milliseconds / 60000), std::floor(std::fmod(milliseconds / 1000, 60)));
}

std::string summary(const std::vector<Run>& runs) {
  std::string html =
      R"(<div class="table"><table><tr><th>Run<th>Steps<th>Last loss<th>Last validation<th>Best validation<th>Median tokens/s<th>Minutes in steps)"
      "\n";
  for (std::size_t i = 0; i < runs.size(); ++i)
    html += fmt::format("<tr><th>{}{}\n", tag_of(runs, i), summary_cells(runs[i]));
  return html + "</table></div>\n";
}

std::string charts(const std::vector<Run>& runs) {
  std::string html = R"(<div class="charts">)";
  for (const Metric& metric : kMetrics) {
    std::vector<Series> series;
    series.reserve(runs.size());
    for (const Run& run : runs) series.push_back({run.name, run.points(metric.field)});
    html += chart(metric.title, series, metric.from_zero);
  }
  return html + "</div>\n";
}

std::string samples(const std::vector<Run>& runs) {
  std::string html;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const auto& all = runs[i].samples;
    if (!all.empty()) html += fmt::format("<h3>{}</h3>\n", tag_of(runs, i));
    for (auto sample = all.rbegin(); sample != all.rend(); ++sample) {
      // A browser drops the newline that follows <pre>, so the text's own first one survives.
      html += fmt::format("<details{}><summary>Step {}</summary><pre>\n{}</pre></details>\n",
                          sample == all.rbegin() ? " open" : "", sample->first,
                          html_text(sample->second));
    }
  }
  return html.empty() ? "" : "<h2>Samples</h2>\n" + html;
}

std::string settings(const std::vector<Run>& runs) {
  // The bool says whether the name is a flag, so that the model, data and device come first.
  std::set<std::pair<bool, std::string>> names;
  std::string html = R"(<h2>Settings</h2><div class="table"><table><tr><th>)";
  for (std::size_t i = 0; i < runs.size(); ++i) {
    html += "<th>" + tag_of(runs, i);
    for (const auto& [name, value] : runs[i].settings) names.emplace(name.starts_with('-'), name);
  }
  for (const auto& [is_flag, name] : names) {
    std::set<std::string> values;
    std::string cells;
    for (const Run& run : runs)
      cells += "<td>" +
               html_text(
                   *values.insert(run.settings.contains(name) ? run.settings.at(name) : "–").first);
    html += fmt::format("\n<tr{}><th>{}{}", values.size() > 1 ? R"( class="differs")" : "",
                        html_text(name), cells);
  }
  return names.empty() ? "" : html + "</table></div>\n";
}

}  // namespace

std::string page(const std::vector<Path>& runs) {
  const std::vector<Run> read(runs.begin(), runs.end());
  const std::string title =
      read.size() == 1 ? html_text(read[0].name) : fmt::format("{} runs", read.size());
  return fmt::format(
      "{0}{1}<title>kiln: {2}</title></head><body>\n<h1>{2}</h1>\n{3}{4}{5}{6}</body></html>\n",
      kOpening, kHead, title, summary(read), charts(read), samples(read), settings(read));
}

bool is_page(const Path& path) {
  return std::filesystem::is_regular_file(path) && MappedFile(path).text().starts_with(kOpening);
}

}  // namespace kiln::report
