#include "ops/paged_attention.h"

#include "core/host_tensor.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

/// B tokens near the end of T. Each two are neighbours in one sequence, whose pages are scattered.
template <bool GroupedWithWindow>
PagedAttention paged_attention(Maker& m) {
  constexpr int64_t kPageSize = 16;
  const CaseShape& s = m.s;
  AttentionShape shape = GroupedWithWindow ? m.grouped_attention() : m.attention();
  if (GroupedWithWindow) shape.window = s.seq / 3 + 1;
  const Tensor positions = host_tensor({s.batch}, DType::kI32);
  const Tensor tables = host_tensor({s.batch, s.seq / kPageSize + 1}, DType::kI32);
  const int64_t pages = ceil_div(s.batch, 2) * tables.cols();
  const Random order = m.next_random();
  for (int64_t row = 0; row < s.batch; ++row) {
    positions.as<int32_t>()[row] =
        static_cast<int32_t>(std::max<int64_t>(s.seq - 1 - row / 2, 0) + row % 2);
    for (int64_t i = 0; i < tables.cols(); ++i) {
      tables.as<int32_t>()[row * tables.cols() + i] =
          static_cast<int32_t>(permuted(row / 2 * tables.cols() + i, pages, order));
    }
  }
  return {m.normal({s.batch, 1, shape.qkv_width()}),
          m.upload(positions),
          m.upload(tables),
          m.normal({pages, kPageSize, 2 * shape.kv_width()}),
          m.blank({s.batch, 1, shape.query_width()}),
          shape};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(paged_attention<false>),
                     make_case(paged_attention<true>, "grouped, window")};
});

}  // namespace

}  // namespace kiln::lab
