#pragma once

#include <algorithm>
#include <span>

#include "system/file.h"

namespace kiln {

/// Token ids in memory or on disk, which any thread can read at any place.
class TokenStore {
 public:
  virtual ~TokenStore() = default;

  [[nodiscard]] virtual int64_t size() const = 0;
  virtual void read(int64_t first, std::span<int32_t> out) const = 0;
};

/// The bytes that an id of this vocabulary is stored in.
[[nodiscard]] inline int64_t id_bytes_for(int64_t vocab) { return vocab > 1 << 16 ? 4 : 2; }

/// Ids of 2 or 4 bytes in a host tensor, which may be a view of a mapped file.
class TensorStore : public TokenStore {
 public:
  TensorStore(Tensor ids, int64_t id_bytes) : ids_(std::move(ids)), id_bytes_(id_bytes) {}

  [[nodiscard]] int64_t size() const final { return ids_.bytes() / id_bytes_; }
  void read(int64_t first, std::span<int32_t> out) const override {
    if (id_bytes_ == 2) {
      std::copy_n(static_cast<const uint16_t*>(ids_.data()) + first, out.size(), out.begin());
    } else {
      std::copy_n(static_cast<const int32_t*>(ids_.data()) + first, out.size(), out.begin());
    }
  }

 private:
  Tensor ids_;
  int64_t id_bytes_;
};

}  // namespace kiln
