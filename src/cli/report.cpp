#include <fmt/core.h>

#include "cli/command.h"
#include "report/document.h"
#include "report/page.h"

namespace kiln::cli {
namespace {

struct ReportFlags {
  std::vector<std::string> runs;
  std::string out = "report.html";
  report::PageOptions page;
};

int run_report(const ReportFlags& flags) {
  if (!report::is_page(flags.out)) reject_if_taken(flags.out);
  write_file(flags.out, report::page({flags.runs.begin(), flags.runs.end()}, flags.page));
  fmt::print("Wrote {}\n", flags.out);
  return 0;
}

}  // namespace

void add_report(Command& program) {
  const auto flags = std::make_shared<ReportFlags>();
  Command command = program.add({"report", "Chart one run or several on an HTML page",
                                 "run --out report.html --smoothing 0.9"},
                                [flags] { return run_report(*flags); });
  command.section("The page");
  command.texts("RUN_DIR", flags->runs, "Run directories, finished or not");
  command.require("RUN_DIR");
  command.text("--out", flags->out, "A new file, or an earlier report to replace");
  static constexpr std::array<std::string_view, 3> kAxisNames{"step", "tokens", "time"};
  command.settings_here(
      {Setting::choice("--x", flags->page.x, kAxisNames).says("What runs along the bottom")});
  command.toggle("--log-x", flags->page.log_x, "Make that axis logarithmic");
  command.toggle("--log-y", flags->page.log_y,
                 "Show losses, rates and norms on a logarithmic axis");
  command.number("--smoothing", flags->page.smoothing, {0, 0.9999},
                 "The share of a moving average that each step keeps, such as 0.9");
}

}  // namespace kiln::cli
