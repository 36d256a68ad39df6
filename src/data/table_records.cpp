#include "data/arrow/module.h"
#include "data/record_formats.h"
#include "system/module.h"
#include "system/utf8.h"

namespace kiln {
namespace {

decltype(&kiln_arrow_module) load_module(const std::string& source) {
  const Module arrow("arrow");
  if (!arrow.was_built()) {
    reject(
        "{} is Parquet or Arrow, and this kiln was built without Apache Arrow; build it with "
        "KILN_ARROW=ON, or convert the file to JSON Lines",
        source);
  }
  if (!arrow.error().empty())
    reject("{} is Parquet or Arrow, and Apache Arrow cannot be loaded: {}", source, arrow.error());
  return arrow.entry_point<decltype(kiln_arrow_module)>();
}

/// Adds up the bytes of a value, and returns whether all its strings are UTF-8. As in JSON, a
/// string may hold NUL.
// NOLINTNEXTLINE(misc-no-recursion): Arrow limits how deeply a schema nests.
bool measure_and_check(const ParsedJson& value, std::size_t& bytes) {
  bytes += sizeof(ParsedJson);
  if (value.is_structured()) {
    bool is_valid = true;
    for (const ParsedJson& part : value) is_valid = measure_and_check(part, bytes) && is_valid;
    return is_valid;
  }
  if (!value.is_string()) return true;
  const auto& text = value.get_ref<const std::string&>();
  bytes += text.size();
  return utf8_length(text) == text.size();
}

class TableReader final : public RecordReader {
 public:
  TableReader(std::shared_ptr<Input> source, TableKind kind, const std::vector<std::string>& fields)
      : RecordReader(std::move(source)), name_(input().name()), kind_(kind) {
    const Input::Origin& origin = *input().origin();
    if (origin.is_packed || origin.path == kStdin ||
        !std::filesystem::is_regular_file(origin.path)) {
      reject(
          "{} is Parquet or Arrow, which cannot be read from a pipe or a compressed file; save it "
          "as a file of its own",
          name_);
    }
    const auto open_table = load_module(name_);
    std::vector<std::string> columns;
    through_arrow([&] {
      table_.reset(open_table(origin.path.c_str(), kind));
      columns = table_->columns();
    });
    const std::vector<int> wanted = find_columns(columns, fields, name_);
    if (wanted.empty()) {
      reject("{} has no column {}; --text-field can name one of {}", name_, quoted_names(fields),
             quoted_names(columns));
    }
    through_arrow([&] { table_->select(wanted); });
  }

 protected:
  std::optional<RawRecord> read() override {
    constexpr int64_t kRowsBetweenProgress = 256;
    if (!table_) return std::nullopt;
    RawRecord record{rows_ + 1};
    through_arrow([&] {
      record.fields = table_->next_row();
      if (rows_ % kRowsBetweenProgress == 0 || record.fields.is_null())
        input().origin()->stored_bytes_read = table_->bytes_read();
    });
    if (record.fields.is_null()) {
      table_.reset();
      return std::nullopt;
    }
    ++rows_;
    if (!measure_and_check(record.fields, record.bytes))
      record.fault = fmt::format("{}: it has a string that is not UTF-8", record.place(name_));
    return record;
  }

 private:
  void through_arrow(const std::function<void()>& work) const {
    try {
      work();
    } catch (const std::exception& error) {
      reject("cannot read {} as {}{}: {}", name_,
             kind_ == TableKind::kParquet ? "Parquet" : "Arrow",
             rows_ > 0 ? fmt::format(" after row {}", rows_) : "", error.what());
    }
  }

  std::string name_;
  TableKind kind_;
  std::unique_ptr<Table> table_;
  int64_t rows_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> read_table_records(std::shared_ptr<Input> input, TableKind kind,
                                                 const std::vector<std::string>& fields) {
  return std::make_unique<TableReader>(std::move(input), kind, fields);
}

}  // namespace kiln
