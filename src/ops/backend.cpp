#include "ops/backend.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {

void Backend::upload(const Tensor& host, const Tensor& device) {
  if (host.size() != device.size())
    fail("cannot upload {} to {}", to_string(host.shape()), to_string(device.shape()));
  const int64_t piece = host.dtype() == device.dtype() ? host.size() : int64_t{1} << 24;
  for (int64_t first = 0; first < host.size(); first += piece) {
    const int64_t count = std::min(piece, host.size() - first);
    const Tensor converted = with_dtype(host.flat().slice(first, count), device.dtype());
    copy(converted, device.flat().slice(first, count));
    synchronize();
  }
}

Tensor Backend::download(const Tensor& device) {
  const Tensor host = host_tensor(device.shape(), device.dtype());
  copy(device, host);
  synchronize();
  return is_real(device.dtype()) ? with_dtype(host, DType::kF32) : host;
}

void check_copy(const Tensor& from, const Tensor& to) {
  if (from.bytes() != to.bytes()) {
    reject("cannot copy {} {} to {} {}", to_string(from.dtype()), to_string(from.shape()),
           to_string(to.dtype()), to_string(to.shape()));
  }
}

}  // namespace kiln
