#pragma once

// What kiln needs of Apache Arrow. It is built as a module that is loaded for the first Parquet or
// Arrow file, so that kiln starts quickly and also runs where Arrow's libraries are missing.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "data/arrow/table_kind.h"

namespace kiln {

/// An open Parquet or Arrow file. All faults are thrown as some std::exception.
class Table {
 public:
  virtual ~Table() = default;

  [[nodiscard]] virtual std::vector<std::string> columns() const = 0;
  /// Starts reading these columns, which are in ascending order.
  virtual void select(const std::vector<int>& columns) = 0;
  /// The next row as an object, or null at the end. Strings are not checked for being UTF-8.
  [[nodiscard]] virtual nlohmann::json next_row() = 0;
  /// Roughly how much of the file has been read.
  [[nodiscard]] virtual int64_t bytes_read() const = 0;
};

}  // namespace kiln

/// The caller owns the table.
extern "C" kiln::Table* kiln_arrow_module(const char* path, kiln::TableKind kind);
