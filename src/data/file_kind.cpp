#include "data/file_kind.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/parse.h"

namespace kiln {
namespace {

using namespace std::string_view_literals;

struct Advice {
  std::string_view sign;  ///< The first bytes of a file.
  std::string_view text;
};

constexpr std::string_view kDocument = "it is a formatted document; export it as plain text";

/// These are zip files of XML, which would pass for text.
constexpr std::array kOfficeZips{".xlsx"sv, ".ods"sv, ".docx"sv, ".odt"sv, ".epub"sv};

/// These could pass for text or for token ids. Other binary files fail as text that is not UTF-8.
constexpr Advice kByOpening[] = {
    {"\x93NUMPY",
     "it is NumPy's format; if it holds token ids, write them with "
     "array.astype('uint32').tofile('ids.bin') and give --bin-dtype uint32"},
    {"%PDF-", kDocument},
    {"{\\rtf1", kDocument},
    {"version https://git-lfs.", "it is only a Git LFS pointer; fetch the file with git lfs pull"}};

}  // namespace

TextFormat format_by_name(const Path& name, DataRules rules) {
  const std::string extension = lower_case(name.extension().string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json")
    return TextFormat::kJson;
  if (extension == ".txt" || extension == ".md") return TextFormat::kPlain;
  if (!rules.all_formats) return TextFormat::kAuto;
  if (extension == ".csv") return TextFormat::kCsv;
  return extension == ".tsv" ? TextFormat::kTsv : TextFormat::kAuto;
}

TableKind table_kind(Input& input) {
  const std::string_view opening = input.peek(8);
  // Text can begin with "PAR1" too, but in Parquet a control character of its first header follows.
  if (opening.starts_with("PAR1") && opening.size() > 4 && opening[4] > '\r' && opening[4] < ' ')
    return TableKind::kParquet;
  if (opening.starts_with("ARROW1\0"sv)) return TableKind::kArrowFile;
  if (opening.starts_with("\xff\xff\xff\xff")) return TableKind::kArrowStream;
  const std::string extension = lower_case(input.origin()->inner_name.extension().string());
  if (extension == ".parquet") return TableKind::kParquet;
  return extension == ".arrow" || extension == ".feather" ? TableKind::kArrowFile
                                                          : TableKind::kNone;
}

std::string_view advice_for(std::string_view opening) {
  for (const Advice& advice : kByOpening) {
    if (opening.starts_with(advice.sign)) return advice.text;
  }
  return {};
}

std::shared_ptr<Input> open_input(const Path& path, const TextOptions& options) {
  std::shared_ptr<Input> input = decompressed(open_stored(path), options.rules);
  if (options.raw || !options.rules.all_formats) return input;
  if (is_archive(*input)) {
    if (std::ranges::count(kOfficeZips, lower_case(path.extension().string())) > 0)
      reject(
          "cannot read {}: it is an office file; save the sheet as CSV UTF-8, or the document as "
          "plain text",
          input->name());
    input = decompressed(only_file_in(input), options.rules);
  }
  const std::string_view advice = advice_for(input->peek(32));
  if (!advice.empty() && options.format != TextFormat::kPlain)
    reject("cannot read {}: {}", input->name(), advice);
  return input;
}

bool is_foreign(const Path& path, DataRules rules) {
  constexpr std::size_t kLookedAt = 8 << 10;
  if (path.extension() == ".bin") return false;
  const std::shared_ptr<Input> input = decompressed(open_stored(path), rules);
  if (format_by_name(input->origin()->inner_name, rules) != TextFormat::kAuto) return false;
  if (rules.all_formats ? table_kind(*input) != TableKind::kNone : input->origin()->is_packed)
    return false;
  const std::string_view opening = input->peek(kLookedAt).substr(0, kLookedAt);
  const bool is_marked = opening.starts_with("\xff\xfe") || opening.starts_with("\xfe\xff") ||
                         opening.starts_with("\xef\xbb\xbf");
  const bool is_document =
      opening.starts_with("%PDF") || (rules.all_formats && advice_for(opening) == kDocument);
  return !is_marked && (is_document || opening.find('\0') != std::string_view::npos);
}

}  // namespace kiln
