#pragma once

#include <functional>
#include <string>
#include <vector>

#include "system/file.h"

namespace kiln::test {

/// One of kiln's parsers, and the file in a folder of samples that it reads.
struct Parser {
  std::string name;
  std::string file;
  std::function<void(const Path& file)> read;

  /// Puts `bytes` in the file's place and reads it. Returns whether they were accepted. Any
  /// exception but an InputError is a fault, and passes through.
  [[nodiscard]] bool accepts(const Path& folder, std::string_view bytes) const;
};

[[nodiscard]] const std::vector<Parser>& all_parsers();

/// Writes a small, valid file for each parser.
void write_samples(const Path& folder);

}  // namespace kiln::test
