#include "report/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "report/document.h"
#include "report/html.h"
#include "report/run.h"

namespace kiln::report {
namespace {

struct Metric {
  std::string_view field, title;
  bool from_zero;
  bool is_noisy;  ///< It has a value for each step, which smoothing suits.
  bool may_be_log;
};
constexpr std::array<Metric, 21> kMetrics{
    {{"loss", "Loss", false, true, true},
     {"val_loss", "Validation loss", false, false, true},
     {"lr", "Learning rate", true, false, true},
     {"grad_norm", "Gradient norm", true, true, true},
     {"tokens_per_s", "Throughput, in tokens/s", true, true, false},
     {"balance_loss", "Balancing loss of the experts", false, true, false},
     {"expert_overload", "Busiest expert's load, over the mean", true, true, false},
     {"idle_experts", "Share of experts that no token picked", true, true, false},
     {"reward", "Reward", false, true, false},
     {"val_reward", "Reward of greedy answers, on validation", false, false, false},
     {"no_signal", "Share of groups whose answers all get one reward", true, true, false},
     {"answer_tokens", "Tokens in an answer", true, true, false},
     {"truncated", "Share of answers that are cut off", true, true, false},
     {"entropy", "Entropy of a token, in nats", true, true, false},
     {"sampler_gap", "Gap between the sampler's and the trainer's log-probabilities", true, true,
      false},
     {"kl", "KTO's estimate of the divergence from the reference", true, true, false},
     {"margin", "Margin of the chosen answers", false, true, false},
     {"val_margin", "Margin of the chosen answers, on validation", false, false, false},
     {"accuracy", "Share ranked right", true, true, false},
     {"val_accuracy", "Share ranked right, on validation", true, false, false},
     {"hellaswag", "HellaSwag accuracy", false, false, false}}};

std::string tag_of(const std::vector<Run>& runs, std::size_t index) {
  return fmt::format(R"(<span class="{}">■</span> {})", colour_class(index),
                     html_text(runs[index].name));
}

std::string summary_cells(const Run& run) {
  const auto lower = [](const Point& a, const Point& b) { return a.y < b.y; };
  const auto last = [](const std::vector<Point>& points) {
    return points.empty() ? "–" : fmt::format("{:.4f}", points.back().y);
  };
  const std::vector<Point> validation = run.points("val_loss");
  const auto best = std::min_element(validation.begin(), validation.end(), lower);
  std::vector<Point> rates = run.points("tokens_per_s");
  std::sort(rates.begin(), rates.end(), lower);
  const double seconds = run.seconds();
  return fmt::format(
      "<td>{}{}<td>{}<td>{}<td>{}<td>{}<td>{:.0f}:{:02.0f}", run.steps,
      run.skipped > 0 ? fmt::format(" ({} skipped)", run.skipped) : "", last(run.points("loss")),
      last(validation),
      validation.empty() ? "–" : fmt::format("{:.4f} at step {:.0f}", best->y, best->x),
      rates.empty() ? "–" : fmt::format("{:.0f}", rates[rates.size() / 2].y),
      std::floor(seconds / 60), std::floor(std::fmod(seconds, 60)));
}

std::string summary(const std::vector<Run>& runs) {
  std::string html =
      R"(<div class="table"><table><tr><th>Run<th>Steps<th>Last loss<th>Last validation<th>Best validation<th>Median tokens/s<th>Minutes in steps)"
      "\n";
  for (std::size_t i = 0; i < runs.size(); ++i)
    html += fmt::format("<tr><th>{}{}\n", tag_of(runs, i), summary_cells(runs[i]));
  return html + "</table></div>\n";
}

/// The name of the unit that suits the longest run, and its seconds.
std::pair<const char*, double> time_unit(const std::vector<Run>& runs) {
  double longest = 0;
  for (const Run& run : runs) longest = std::max(longest, run.seconds());
  if (longest > 3 * 3600) return {"hours in steps", 3600};
  if (longest > 3 * 60) return {"minutes in steps", 60};
  return {"seconds in steps", 1};
}

/// With each of several rewards after their sum. The result refers to the runs.
std::vector<Metric> metrics_in(const std::vector<Run>& runs) {
  std::set<std::string_view> parts;
  for (const Run& run : runs) {
    for (const auto& [field, points] : run.metrics) {
      if (field.starts_with("reward_")) parts.insert(field);
    }
  }
  std::vector<Metric> metrics;
  for (const Metric& metric : kMetrics) {
    metrics.push_back(metric);
    if (metric.field != "reward") continue;
    for (const std::string_view part : parts) metrics.push_back({part, part, false, true, false});
  }
  return metrics;
}

std::string charts(const std::vector<Run>& runs, const PageOptions& options) {
  const auto [unit, seconds] = time_unit(runs);
  const char* x_label = std::array{"step", "tokens", unit}.at(static_cast<std::size_t>(options.x));
  std::string html = R"(<div class="charts">)";
  for (const Metric& metric : metrics_in(runs)) {
    const std::string field(metric.field);
    std::vector<Series> series;
    for (const Run& run : runs) {
      series.push_back({run.name, run.points(field)});
      if (options.x == XAxis::kTokens) series.back().points = run.by_tokens(field);
      if (options.x == XAxis::kTime) series.back().points = run.by_time(field, seconds);
    }
    html += chart(html_text(metric.title), std::move(series),
                  {x_label, metric.from_zero, options.log_x, options.log_y && metric.may_be_log,
                   metric.is_noisy ? options.smoothing : 0});
  }
  return html + "</div>\n";
}

std::string samples(const std::vector<Run>& runs) {
  std::string html;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const auto& all = runs[i].samples;
    if (!all.empty()) html += fmt::format("<h3>{}</h3>\n", tag_of(runs, i));
    for (auto sample = all.rbegin(); sample != all.rend(); ++sample) {
      const auto& [prompt, continuation, expected] = sample->second;
      // A browser drops the newline that follows <pre>, so the text's own first one survives.
      html += fmt::format(
          "<details{}><summary>Step {}</summary><div "
          "class=\"sides\"><pre>\n{}{}</pre>{}</div></details>\n",
          sample == all.rbegin() ? " open" : "", sample->first,
          prompt.empty() ? ""
                         : fmt::format(R"(<mark title="The prompt">{}</mark>)", html_text(prompt)),
          html_text(continuation),
          expected.empty()
              ? ""
              : fmt::format("<pre><small>Expected</small>\n{}</pre>", html_text(expected)));
    }
  }
  return html.empty() ? "" : "<h2>Samples</h2>\n" + html;
}

/// A table of the settings on which the runs differ, or of all.
std::string settings_table(const std::vector<Run>& runs, bool only_differing) {
  // The bool says whether the name is a flag, so that the model, data and device come first.
  std::set<std::pair<bool, std::string>> names;
  std::string heading;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    heading += "<th>" + tag_of(runs, i);
    for (const auto& [name, value] : runs[i].settings) names.emplace(name.starts_with('-'), name);
  }
  std::string rows;
  for (const auto& [is_flag, name] : names) {
    std::vector<std::string> values;
    values.reserve(runs.size());
    for (const Run& run : runs)
      values.push_back(run.settings.contains(name) ? html_text(run.settings.at(name)) : "–");
    if (only_differing && std::ranges::count(values, values[0]) == std::ssize(values)) continue;
    rows += fmt::format("\n<tr><th>{}<td>{}", html_text(name), fmt::join(values, "<td>"));
  }
  if (rows.empty()) return "";
  return fmt::format("<h2>{}</h2><div class=\"table\"><table><tr><th>{}{}</table></div>\n",
                     only_differing ? "Settings that differ" : "Settings", heading, rows);
}

}  // namespace

std::string page(const std::vector<Path>& runs, const PageOptions& options) {
  const std::vector<Run> read(runs.begin(), runs.end());
  const std::string title =
      read.size() == 1 ? html_text(read[0].name) : fmt::format("{} runs", read.size());
  return document(title, summary(read) + settings_table(read, true) + charts(read, options) +
                             samples(read) + settings_table(read, false));
}

}  // namespace kiln::report
