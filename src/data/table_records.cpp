#include <algorithm>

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

/// A row of plain strings, as most text is, needs no JSON to be written and parsed.
void fill_record(std::vector<TableCell>& row, RawRecord& record) {
  if (std::ranges::none_of(row, &TableCell::is_json)) {
    for (TableCell& cell : row) record.fields[cell.column] = std::move(cell.text);
    return;
  }
  for (const TableCell& cell : row) {
    record.json += record.json.empty() ? '{' : ',';
    append_json_string(cell.column, record.json);
    record.json += ':';
    if (cell.is_json) {
      record.json += cell.text;
    } else {
      append_json_string(cell.text, record.json);
    }
  }
  record.json += '}';
}

class TableReader final : public RecordReader {
 public:
  TableReader(std::shared_ptr<Input> source, TableKind kind, const std::vector<std::string>& needed,
              const std::vector<std::string>& fields)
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
    if (std::ranges::find_first_of(columns, needed, is_same_name) == columns.end())
      throw InputError(no_column_message(name_, needed, columns));
    const std::vector<int> wanted = choose_columns(columns, fields);
    through_arrow([&] { table_->select(wanted); });
  }

 protected:
  std::optional<RawRecord> read() override {
    constexpr int64_t kRowsBetweenProgress = 256;
    if (!table_) return std::nullopt;
    std::optional<std::vector<TableCell>> row;
    through_arrow([&] {
      row = table_->next_row();
      if (rows_ % kRowsBetweenProgress == 0 || !row)
        input().origin()->stored_bytes_read = table_->bytes_read();
    });
    if (!row) {
      table_.reset();
      return std::nullopt;
    }
    RawRecord record{++rows_};
    for (const TableCell& cell : *row) {
      record.bytes += sizeof(ParsedJson) + cell.text.size();
      if (utf8_length(cell.text) == cell.text.size()) continue;
      record.fault =
          fmt::format("{}: its \"{}\" is not UTF-8 text", record.place(name_), cell.column);
      record.faulty_column = cell.column;
    }
    if (record.fault.empty()) fill_record(*row, record);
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
                                                 const std::vector<std::string>& needed,
                                                 const std::vector<std::string>& fields) {
  return std::make_unique<TableReader>(std::move(input), kind, needed, fields);
}

}  // namespace kiln
