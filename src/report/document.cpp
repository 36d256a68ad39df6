#include "report/document.h"

#include <fmt/core.h>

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
mark { background: #e69f0040; color: inherit; border-right: 2px solid #e69f00; }
small { font-weight: 400; opacity: 0.75; } summary { cursor: pointer; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)); gap: 16px 24px; margin-top: 24px; }
figure { margin: 0; } figcaption { font-weight: 600; }
text { font-size: 12px; fill: CanvasText; opacity: 0.75; } .grid { stroke: var(--rule); }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; }
polygon { fill: currentColor; stroke: currentColor; opacity: 0.2; } circle { fill: currentColor; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: var(--faint); padding: 12px; margin: 4px 0; }
.sides { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr); gap: 12px; }
.c0 { color: #2077c4; } .c1 { color: #d55e00; } .c2 { color: #009e73; } .c3 { color: #cc79a7; }
.c4 { color: #e69f00; } .c5 { color: #56b4e9; } .c6 { color: #8c6bd1; } .c7 { color: #888; }
</style>
)";

}  // namespace

std::string document(const std::string& title, const std::string& body) {
  return fmt::format(
      "{0}{1}<title>kiln: {2}</title></head><body>\n<h1>{2}</h1>\n{3}</body></html>\n", kOpening,
      kHead, title, body);
}

bool is_page(const Path& path) {
  return std::filesystem::is_regular_file(path) && MappedFile(path).text().starts_with(kOpening);
}

}  // namespace kiln::report
