#include <fmt/core.h>

#include "cli/command.h"
#include "report/page.h"

namespace kiln::cli {
namespace {

struct ReportFlags {
  std::vector<std::string> runs;
  std::string out = "report.html";
};

int run_report(const ReportFlags& flags) {
  if (!report::is_page(flags.out)) reject_if_taken(flags.out);
  write_file(flags.out, report::page({flags.runs.begin(), flags.runs.end()}));
  fmt::print("Wrote {}\n", flags.out);
  return 0;
}

}  // namespace

void add_report(Command& program) {
  const auto flags = std::make_shared<ReportFlags>();
  Command command = program.add("report", "Chart one run or several on an HTML page",
                                [flags] { return run_report(*flags); });
  command.texts("RUN_DIR", flags->runs, "Run directories, finished or not");
  command.require("RUN_DIR");
  command.text("--out", flags->out, "A new file, or an earlier report to replace");
}

}  // namespace kiln::cli
