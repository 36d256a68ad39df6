#pragma once

#include "formats/safetensors.h"

namespace kiln {

/// A model's safetensors files, in which a tensor NAME may be packed. Such a one is read in bf16.
/// - FP8 has NAME_scale_inv beside it: a factor for each block of its matrices, or one for all.
/// - MXFP4 is NAME_blocks, with 32 weights in 16 bytes, and NAME_scales, with their exponent.
class PackedWeights {
 public:
  /// `fp8_block` is the rows and columns that share a factor.
  PackedWeights(const std::vector<Path>& paths, const Shape& fp8_block)
      : files_(paths), fp8_block_(fp8_block) {}

  /// A packed tensor is listed once, as NAME.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool is_mxfp4(const std::string& name) const;
  [[nodiscard]] const SafetensorsReader& files() const { return files_; }

  // These are as SafetensorsReader's.
  [[nodiscard]] bool is_stored_as(const std::string& name, HfDtype dtype) const;
  void check(const std::string& name, const Shape& shape) const;
  [[nodiscard]] Tensor read(const std::string& name, const Shape& shape) const;
  [[nodiscard]] OtherParts::RawTensor raw(const std::string& name) const;

 private:
  [[nodiscard]] bool is_fp8(const std::string& name) const;
  [[nodiscard]] Shape scales_shape(const std::string& name, const Shape& shape) const;
  [[nodiscard]] Tensor read_fp8(const std::string& name, const Shape& shape) const;
  [[nodiscard]] Tensor read_mxfp4(const std::string& name, const Shape& shape) const;

  SafetensorsReader files_;
  Shape fp8_block_;
};

}  // namespace kiln
