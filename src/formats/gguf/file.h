#pragma once

// The container: GGUF version 3, which is a list of keys and values and then a list of tensors.

#include <functional>
#include <map>
#include <variant>
#include <vector>

#include "formats/gguf/dtype.h"
#include "system/file.h"

namespace kiln::gguf {

using Value = std::variant<uint32_t, float, bool, std::string, std::vector<int32_t>,
                           std::vector<float>, std::vector<std::string>>;
using Metadata = std::map<std::string, Value>;

struct TensorToWrite {
  std::string name;
  Shape shape;
  Dtype dtype;
  std::function<Tensor()> read;  ///< Gives a host tensor, in fp32 or bf16.
};

/// Holds one tensor at a time.
void write_file(const Metadata& metadata, const std::vector<TensorToWrite>& tensors,
                FileWriter& file);

/// Reads a file that has only those kinds of values and tensors.
class Reader {
 public:
  explicit Reader(const Path& path);

  /// A key that is absent gives zero, or an empty value.
  template <class T>
  [[nodiscard]] T get(const std::string& key) const {
    const auto found = metadata_.find(key);
    return found == metadata_.end() ? T{} : std::get<T>(found->second);
  }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] bool contains(const std::string& tensor) const { return tensors_.contains(tensor); }
  /// In fp32. It must have this shape.
  [[nodiscard]] Tensor read(const std::string& tensor, const Shape& shape) const;

 private:
  struct Entry {
    std::vector<int64_t> extents;
    Dtype dtype{};
    int64_t offset = 0;
  };

  MappedFile file_;
  Metadata metadata_;
  std::map<std::string, Entry> tensors_;
  int64_t data_start_ = 0;
};

/// Says that a GGUF file cannot serve as a model or a tokenizer, and what can.
[[noreturn]] void reject_as_input(const std::string& name);
[[nodiscard]] bool is_gguf(const MappedFile& file);

}  // namespace kiln::gguf
