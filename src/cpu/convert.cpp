#include "core/host_tensor.h"
#include "cpu/kernels.h"

namespace kiln::cpu {

bool convert(Call& call, const Convert& op) {
  if (!call.dry()) convert_on_host(op.x, op.y);
  return true;
}

}  // namespace kiln::cpu
