// The only file that sees Apache Arrow's headers.

#include "data/arrow/module.h"

#include <arrow/array.h>
#include <arrow/c/bridge.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/ipc/writer.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace kiln {
namespace {

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return result.MoveValueUnsafe();
}

/// A string as it is, or any other value as JSON. Writing JSON as text keeps a struct's order.
struct CellValue {
  std::string text;
  bool is_json = true;
};

CellValue value_at(const arrow::Array& array, int64_t index);

void append_as_json(const CellValue& value, std::string& out) {
  if (value.is_json) {
    out += value.text;
  } else {
    append_json_string(value.text, out);
  }
}

void append_member(std::string_view name, const CellValue& value, std::string& object) {
  if (object.size() > 1) object += ',';
  append_json_string(name, object);
  object += ':';
  append_as_json(value, object);
}

template <class Array>
CellValue number_at(const arrow::Array& array, int64_t index) {
  return {nlohmann::json(static_cast<const Array&>(array).Value(index)).dump()};
}

template <class Array>
CellValue string_at(const arrow::Array& array, int64_t index) {
  return {std::string(static_cast<const Array&>(array).GetView(index)), false};
}

// NOLINTBEGIN(misc-no-recursion): Arrow limits how deeply a schema nests.
template <class Array>
CellValue list_at(const arrow::Array& array, int64_t index) {
  const auto& lists = static_cast<const Array&>(array);
  std::string list = "[";
  for (int64_t i = 0; i < lists.value_length(index); ++i) {
    if (i > 0) list += ',';
    append_as_json(value_at(*lists.values(), lists.value_offset(index) + i), list);
  }
  return {list + ']'};
}

CellValue map_at(const arrow::Array& array, int64_t index) {
  const auto& maps = static_cast<const arrow::MapArray&>(array);
  std::string object = "{";
  for (int64_t i = maps.value_offset(index); i < maps.value_offset(index + 1); ++i)
    append_member(value_at(*maps.keys(), i).text, value_at(*maps.items(), i), object);
  return {object + '}'};
}

/// A struct has every field that any row has, so one that is null was not there.
CellValue struct_at(const arrow::Array& array, int64_t index) {
  const auto& structs = static_cast<const arrow::StructArray&>(array);
  std::string object = "{";
  for (int field = 0; field < structs.num_fields(); ++field) {
    if (structs.field(field)->IsNull(index)) continue;
    append_member(structs.type()->field(field)->name(), value_at(*structs.field(field), index),
                  object);
  }
  return {object + '}'};
}

/// `datasets` stores values of mixed types or keys as the extension arrow.json.
CellValue extension_at(const arrow::Array& array, int64_t index) {
  const auto& extension = static_cast<const arrow::ExtensionArray&>(array);
  CellValue value = value_at(*extension.storage(), index);
  if (extension.extension_type()->extension_name() != "arrow.json") return value;
  if (!nlohmann::json::accept(value.text))
    throw std::runtime_error("a value of the type JSON is not JSON");
  return {std::move(value.text)};
}

CellValue value_at(const arrow::Array& array, int64_t index) {
  if (array.IsNull(index)) return {"null"};
  switch (array.type_id()) {
    case arrow::Type::BOOL:
      return number_at<arrow::BooleanArray>(array, index);
    case arrow::Type::INT8:
      return number_at<arrow::Int8Array>(array, index);
    case arrow::Type::INT16:
      return number_at<arrow::Int16Array>(array, index);
    case arrow::Type::INT32:
      return number_at<arrow::Int32Array>(array, index);
    case arrow::Type::INT64:
      return number_at<arrow::Int64Array>(array, index);
    case arrow::Type::UINT8:
      return number_at<arrow::UInt8Array>(array, index);
    case arrow::Type::UINT16:
      return number_at<arrow::UInt16Array>(array, index);
    case arrow::Type::UINT32:
      return number_at<arrow::UInt32Array>(array, index);
    case arrow::Type::UINT64:
      return number_at<arrow::UInt64Array>(array, index);
    case arrow::Type::FLOAT:
      return number_at<arrow::FloatArray>(array, index);
    case arrow::Type::DOUBLE:
      return number_at<arrow::DoubleArray>(array, index);
    case arrow::Type::STRING:
    case arrow::Type::BINARY:
      return string_at<arrow::BinaryArray>(array, index);
    case arrow::Type::LARGE_STRING:
    case arrow::Type::LARGE_BINARY:
      return string_at<arrow::LargeBinaryArray>(array, index);
    case arrow::Type::STRING_VIEW:
    case arrow::Type::BINARY_VIEW:
      return string_at<arrow::BinaryViewArray>(array, index);
    case arrow::Type::LIST:
      return list_at<arrow::ListArray>(array, index);
    case arrow::Type::LARGE_LIST:
      return list_at<arrow::LargeListArray>(array, index);
    case arrow::Type::FIXED_SIZE_LIST:
      return list_at<arrow::FixedSizeListArray>(array, index);
    case arrow::Type::MAP:
      return map_at(array, index);
    case arrow::Type::STRUCT:
      return struct_at(array, index);
    case arrow::Type::DICTIONARY: {
      const auto& indices = static_cast<const arrow::DictionaryArray&>(array);
      return value_at(*indices.dictionary(), indices.GetValueIndex(index));
    }
    case arrow::Type::EXTENSION:
      return extension_at(array, index);
    default: {
      // A date, say, may stand beside the text in a struct. If it is asked for, this names it.
      std::string object = "{";
      append_member("unsupported type", {array.type()->ToString(), false}, object);
      return {object + '}'};
    }
  }
}
// NOLINTEND(misc-no-recursion)

/// Hands out the rows of record batches, of which it holds one.
class BatchedTable : public Table {
 public:
  std::optional<std::vector<TableCell>> next_row() final {
    while (!batch_ || row_ == batch_->num_rows()) {
      batch_.reset();
      batch_ = next_batch();
      if (!batch_) return std::nullopt;
      row_ = 0;
    }
    std::vector<TableCell> row;
    for (int column = 0; column < batch_->num_columns(); ++column) {
      CellValue value = value_at(*batch_->column(column), row_);
      row.push_back({batch_->column_name(column), std::move(value.text), value.is_json});
    }
    ++row_;
    return row;
  }

 protected:
  /// Null at the end.
  virtual std::shared_ptr<arrow::RecordBatch> next_batch() = 0;

 private:
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t row_ = 0;
};

class ParquetTable final : public BatchedTable {
 public:
  explicit ParquetTable(const std::shared_ptr<arrow::io::ReadableFile>& file)
      : file_bytes_(checked(file->GetSize())) {
    // By default a whole row group is fetched at once, and a file may be one row group.
    parquet::ReaderProperties pages(arrow::system_memory_pool());
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches;
    batches.set_pre_buffer(false);
    batches.set_arrow_extensions_enabled(true);  // For JSON in a file that has no Arrow schema.
    reader_ = checked(parquet::arrow::FileReader::Make(
        arrow::system_memory_pool(), parquet::ParquetFileReader::Open(file, pages), batches));
    metadata_ = reader_->parquet_reader()->metadata();
  }

  [[nodiscard]] std::vector<std::string> columns() const override {
    std::shared_ptr<arrow::Schema> schema;
    check(reader_->GetSchema(&schema));
    return schema->field_names();
  }

  void select(const std::vector<int>& columns) override {
    // Parquet numbers the leaves of nested columns.
    const parquet::SchemaDescriptor& schema = *metadata_->schema();
    for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
      const int column = schema.group_node()->FieldIndex(*schema.GetColumnRoot(leaf));
      if (std::binary_search(columns.begin(), columns.end(), column)) leaves_.push_back(leaf);
    }
  }

  [[nodiscard]] int64_t bytes_read() const override {
    const auto all = static_cast<double>(std::max({metadata_->num_rows(), rows_read_, int64_t{1}}));
    return static_cast<int64_t>(static_cast<double>(rows_read_) / all *
                                static_cast<double>(file_bytes_));
  }

 protected:
  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    constexpr int64_t kBatchBytes = 4 << 20;
    constexpr int64_t kMostRows = 256;
    while (true) {
      if (auto batch = batches_ ? checked(batches_->Next()) : nullptr) {
        check(batch->Validate());
        rows_read_ += batch->num_rows();
        return batch;
      }
      if (groups_begun_ == metadata_->num_row_groups()) break;
      const auto group = metadata_->RowGroup(groups_begun_);
      const int64_t row_bytes = group->total_byte_size() / std::max<int64_t>(group->num_rows(), 1);
      reader_->set_batch_size(
          std::clamp<int64_t>(kBatchBytes / std::max<int64_t>(row_bytes, 1), 1, kMostRows));
      batches_ = checked(reader_->GetRecordBatchReader({groups_begun_++}, leaves_));
    }
    if (rows_read_ == metadata_->num_rows()) return nullptr;
    throw std::runtime_error("it has " + std::to_string(rows_read_) +
                             " rows, and its footer counts " +
                             std::to_string(metadata_->num_rows()));
  }

 private:
  int64_t file_bytes_;
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::vector<int> leaves_;
  int groups_begun_ = 0;
  int64_t rows_read_ = 0;
};

/// Arrow's own two formats: the stream, which Hugging Face's `datasets` saves, and the file, which
/// is also called Feather.
class IpcTable final : public BatchedTable {
 public:
  IpcTable(std::shared_ptr<arrow::io::ReadableFile> file, bool is_stream)
      : file_(std::move(file)), file_bytes_(checked(file_->GetSize())), is_stream_(is_stream) {
    open({});
  }

  [[nodiscard]] std::vector<std::string> columns() const override {
    return (is_stream_ ? stream_->schema() : indexed_->schema())->field_names();
  }
  void select(const std::vector<int>& columns) override { open(columns); }

  [[nodiscard]] int64_t bytes_read() const override {
    if (is_stream_) return checked(input_->Tell());
    return file_bytes_ / std::max(indexed_->num_record_batches(), 1) * batches_read_;
  }

 protected:
  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    std::shared_ptr<arrow::RecordBatch> batch;
    if (is_stream_) {
      batch = checked(stream_->Next());
    } else if (batches_read_ < indexed_->num_record_batches()) {
      batch = checked(indexed_->ReadRecordBatch(batches_read_++));
    }
    // The offsets in these formats are used as they are stored, so a damaged one must be caught.
    if (batch) check(batch->ValidateFull());
    if (!batch && is_stream_ && bytes_read() != file_bytes_)
      throw std::runtime_error("more bytes follow the end of its stream");
    return batch;
  }

 private:
  /// No columns means all of them.
  void open(const std::vector<int>& columns) {
    auto options = arrow::ipc::IpcReadOptions::Defaults();
    options.memory_pool = arrow::system_memory_pool();
    options.use_threads = false;
    options.included_fields = columns;
    if (is_stream_) {
      // The file itself would allocate whatever size a damaged message claims, before it reads.
      input_ = checked(arrow::io::RandomAccessFile::GetStream(file_, 0, file_bytes_));
      stream_ = checked(arrow::ipc::RecordBatchStreamReader::Open(input_, options));
    } else {
      indexed_ = checked(arrow::ipc::RecordBatchFileReader::Open(file_, options));
    }
  }

  std::shared_ptr<arrow::io::ReadableFile> file_;
  int64_t file_bytes_;
  bool is_stream_;
  std::shared_ptr<arrow::io::InputStream> input_;
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;
  int batches_read_ = 0;
};

}  // namespace
}  // namespace kiln

kiln::Table* kiln_arrow_module(const char* path, kiln::TableKind kind) {
  using namespace kiln;
  auto file = checked(arrow::io::ReadableFile::Open(path, arrow::system_memory_pool()));
  if (kind == TableKind::kParquet) return new ParquetTable(file);
  return new IpcTable(std::move(file), kind == TableKind::kArrowStream);
}

void kiln_arrow_save_stream(void* stream, const char* path) {
  using namespace kiln;
  const auto reader =
      checked(arrow::ImportRecordBatchReader(static_cast<ArrowArrayStream*>(stream)));
  const auto file = checked(arrow::io::FileOutputStream::Open(path));
  auto options = arrow::ipc::IpcWriteOptions::Defaults();
  options.memory_pool = arrow::system_memory_pool();
  const auto writer = checked(arrow::ipc::MakeStreamWriter(file, reader->schema(), options));
  while (const std::shared_ptr<arrow::RecordBatch> batch = checked(reader->Next()))
    check(writer->WriteRecordBatch(*batch));
  check(writer->Close());
  check(file->Close());
}
