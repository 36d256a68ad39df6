#include "data/file_kind.h"

#include <algorithm>

#include "core/check.h"
#include "core/parse.h"

namespace kiln {
namespace {

using namespace std::string_view_literals;

struct Advice {
  std::string_view sign;  ///< The first bytes of a file, or the extension of a zip file.
  std::string_view text;
};

constexpr std::string_view kWorkbook = "it is a workbook; save the sheet as CSV UTF-8";
constexpr std::string_view kDocument = "it is a formatted document; export it as plain text";
constexpr std::string_view kArray =
    "it is NumPy's format; if it holds token ids, write them with "
    "array.astype('uint32').tofile('ids.bin') and give --bin-dtype uint32";
constexpr std::string_view kArchive = "it is an archive; unpack it, and give the folder";
constexpr std::string_view kPickle = "it is a Python pickle; export its records as JSON Lines";
constexpr std::string_view kPicture = "it is a picture";

constexpr Advice kByOpening[] = {
    {"\x93NUMPY", kArray},
    {"%PDF-", kDocument},
    {"{\\rtf1", kDocument},
    {"\xd0\xcf\x11\xe0", "it is an old Office file; save it as CSV UTF-8 or as plain text"},
    {"7z\xbc\xaf", kArchive},
    {"Rar!\x1a", kArchive},
    {"\x80\x04\x95", kPickle},
    {"\x80\x05\x95", kPickle},
    {"SQLite format 3\0"sv, "it is a database; export a table as CSV or JSON Lines"},
    {"\x89PNG", kPicture},
    {"\xff\xd8\xff", kPicture},
    {"version https://git-lfs.", "it is only a Git LFS pointer; fetch the file with git lfs pull"}};

constexpr Advice kZipsByExtension[] = {
    {".xlsx", kWorkbook}, {".ods", kWorkbook}, {".docx", kDocument}, {".odt", kDocument},
    {".epub", kDocument}, {".npz", kArray},    {".pt", kPickle}};

}  // namespace

TextFormat format_by_name(const Path& name, DataRules rules) {
  const std::string extension = lower_case(name.extension().string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json")
    return TextFormat::kJson;
  if (extension == ".txt" || extension == ".md") return TextFormat::kPlain;
  if (rules == DataRules::kVersion1) return TextFormat::kAuto;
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
  if (options.raw || options.has_old_rules()) return input;
  if (is_archive(*input)) {
    for (const Advice& advice : kZipsByExtension) {
      if (lower_case(path.extension().string()) == advice.sign)
        reject("cannot read {}: {}", input->name(), advice.text);
    }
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
  if (rules == DataRules::kVersion1 ? input->origin()->is_packed
                                    : table_kind(*input) != TableKind::kNone)
    return false;
  const std::string_view opening = input->peek(kLookedAt).substr(0, kLookedAt);
  const bool is_marked = opening.starts_with("\xff\xfe") || opening.starts_with("\xfe\xff") ||
                         opening.starts_with("\xef\xbb\xbf");
  const bool is_document = opening.starts_with("%PDF") ||
                           (rules != DataRules::kVersion1 && advice_for(opening) == kDocument);
  return !is_marked && (is_document || opening.find('\0') != std::string_view::npos);
}

}  // namespace kiln
