#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "io/file.h"

namespace kiln {

/// Reads tensors from a safetensors file, on demand.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const Path& path);

  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }
  /// An F32, BF16 or I32 host tensor, which must have this shape. It must not be written to.
  [[nodiscard]] Tensor read(const std::string& name, const Shape& shape) const;
  [[nodiscard]] Shape shape_of(const std::string& name) const;

 private:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> extents;
    int64_t offset, bytes;
  };
  [[nodiscard]] const Entry& entry(const std::string& name) const;

  MappedFile file_;
  std::map<std::string, Entry> entries_;
};

/// An fp32 tensor that is made only when its turn comes, so that one copy exists at a time.
struct LazyTensor {
  std::string name;
  Shape shape;
  std::function<Tensor()> make;
};

void write_safetensors(const std::vector<LazyTensor>& tensors, const Path& path);

}  // namespace kiln
