// Stands in for transport.cpp where Gloo is missing.

#include "core/check.h"
#include "distributed/gloo.h"

namespace kiln::distributed {

void require_gloo() {
  reject(
      "several ranks need Gloo, and this kiln was built without it; run scripts/setup, and build "
      "again");
}

std::shared_ptr<Transport> connect_with_gloo(const std::shared_ptr<ControlPlane>& /*control_plane*/,
                                             int /*rank*/, const Launch& /*launch*/) {
  return nullptr;
}

}  // namespace kiln::distributed
