#include "formats/reference_scores.h"
#include "system/json.h"

namespace kiln {
namespace {

constexpr const char* kReferenceFormat = "kiln-reference-scores";
constexpr int kReferenceVersion = 1;

}  // namespace

void write_reference_scores(const ReferenceScores& scores, const Path& run) {
  if (status_of(run / kReferenceScoresName)) std::ignore = read_reference_scores(run);
  write_file(
      run / kReferenceScoresName,
      to_line({{"format", kReferenceFormat}, {"version", kReferenceVersion}, {"sets", scores}}) +
          "\n");
}

ReferenceScores read_reference_scores(const Path& run) {
  const MappedFile file(run / kReferenceScoresName);
  return read_json_object(file.text(), file.name(), [&](const ParsedJson& json) {
    if (json.value("format", ParsedJson()) != kReferenceFormat)
      reject("{} is another program's", file.name());
    if (json.at("version") != kReferenceVersion)
      reject("{} has version {}, and this kiln reads {}; use a newer kiln", file.name(),
             excerpt(json.at("version")), kReferenceVersion);
    return json.at("sets").get<ReferenceScores>();
  });
}

}  // namespace kiln
