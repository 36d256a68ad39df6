#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "formats/hf_dtype.h"
#include "model/weight_source.h"
#include "system/file.h"

namespace kiln {

[[nodiscard]] std::vector<int64_t> extents_of(const Shape& shape);

/// Reads tensors from one or several safetensors files, on demand.
class SafetensorsReader {
 public:
  /// Checks that each tensor lies within its file.
  explicit SafetensorsReader(const std::vector<Path>& paths);

  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] Shape shape_of(const std::string& name) const;
  [[nodiscard]] bool is_stored_as(const std::string& name, HfDtype dtype) const {
    return entry(name).dtype == kSafetensorsDtypeNames.at(static_cast<std::size_t>(dtype));
  }
  /// Rejects a tensor that is missing, or that `read` could not put in this shape and dtype.
  void check(const std::string& name, const Shape& shape, DType dtype = DType::kF32) const;
  /// Fills a host tensor: int32 from I32, bf16 from BF16, or fp32 from F32, F16 or BF16.
  void read(const std::string& name, const Tensor& into) const;
  /// A new host tensor: in bf16 if it is stored so, and otherwise in fp32.
  [[nodiscard]] Tensor read(const std::string& name, const Shape& shape) const;
  /// A tensor of any dtype, as a view of its file.
  [[nodiscard]] OtherParts::RawTensor raw(const std::string& name) const;
  /// Frees the memory that reading such a view has taken.
  void release_pages(const std::string& name) const { entry(name).file.release_pages(); }
  /// Whether two tensors of this shape have the same values.
  [[nodiscard]] bool are_equal(const std::string& one, const std::string& other,
                               const Shape& shape) const;

 private:
  struct Entry {
    MappedFile file;
    std::string dtype;
    std::vector<int64_t> extents;
    int64_t offset, bytes;
  };
  void add_file(const MappedFile& file);
  [[nodiscard]] const Entry& entry(const std::string& name) const;

  /// Fills `into` from element `first` on.
  static void read_part(const Entry& entry, int64_t width, int64_t first, const Tensor& into);

  std::string source_;
  std::map<std::string, Entry> entries_;
};

/// A tensor that is made only when its turn comes, so that one copy exists at a time.
struct LazyTensor {
  std::string name;
  Shape shape;
  std::function<Tensor()> make;
  HfDtype dtype = HfDtype::kF32;  ///< As stored.
};

void write_safetensors(const std::vector<LazyTensor>& tensors, const Path& path,
                       const std::vector<OtherParts::RawTensor>& raw = {});

}  // namespace kiln
