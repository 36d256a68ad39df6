#pragma once

#include <map>
#include <memory>

#include "core/numeric.h"
#include "kiln/tensor.h"

namespace kiln {

/// Hands out uninitialised tensors. Their memory is reused once the last view is dropped; that is
/// safe while kernels are still queued, because they run in the order that they were queued.
class Allocator {
 public:
  virtual ~Allocator() = default;
  [[nodiscard]] virtual Tensor allocate(const Shape& shape, DType dtype) = 0;
};

/// Places tensors in one buffer, each in the first gap that fits. The same requests always get the
/// same offsets, so a dry run on an arena with no buffer tells exactly how large it must be.
class Arena final : public Allocator {
 public:
  /// For a dry run: its tensors have aligned addresses that must not be touched.
  Arena();
  explicit Arena(Tensor buffer);

  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype) override;
  [[nodiscard]] int64_t peak_bytes() const { return peak_; }

 private:
  struct Ledger {
    Tensor buffer;
    std::map<int64_t, int64_t> in_use;  ///< Start and end, in bytes.
  };

  std::shared_ptr<Ledger> ledger_;
  int64_t peak_ = 0;
};

}  // namespace kiln
