#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "system/file.h"

namespace kiln {

/// Reads tensors from one or several safetensors files, on demand.
class SafetensorsReader {
 public:
  /// Checks that each tensor lies within its file.
  explicit SafetensorsReader(const std::vector<Path>& paths);

  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }
  [[nodiscard]] Shape shape_of(const std::string& name) const;
  /// Rejects a tensor that is missing, or that `read` could not put in this shape and dtype.
  void check(const std::string& name, const Shape& shape, DType dtype = DType::kF32) const;
  /// Fills a host tensor: int32 from I32, or fp32 from F32, F16 or BF16.
  void read(const std::string& name, const Tensor& into) const;

 private:
  struct Entry {
    MappedFile file;
    std::string dtype;
    std::vector<int64_t> extents;
    int64_t offset, bytes;
  };
  void add_file(const MappedFile& file);
  [[nodiscard]] const Entry& entry(const std::string& name) const;

  std::string source_;
  std::map<std::string, Entry> entries_;
};

/// A tensor that is made only when its turn comes, so that one copy exists at a time.
struct LazyTensor {
  std::string name;
  Shape shape;
  std::function<Tensor()> make;
  DType dtype = DType::kF32;  ///< As stored: fp32 or bf16.
};

void write_safetensors(const std::vector<LazyTensor>& tensors, const Path& path);

}  // namespace kiln
