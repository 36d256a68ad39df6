#include "reference.h"

#include "core/check.h"

namespace kiln::test {

const Reference& reference_for(const Op& op) {
  static const std::vector<std::vector<Reference>> files = Registration<Reference>::by_file();
  for (const std::vector<Reference>& file : files) {
    for (const Reference& found : file) {
      if (found.op == op.name()) return found;
    }
  }
  fail("{} has no float64 reference", op.name());
}

}  // namespace kiln::test
