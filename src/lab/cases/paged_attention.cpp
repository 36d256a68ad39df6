#include "ops/paged_attention.h"

#include "core/host_tensor.h"
#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

/// B tokens near the end of T. Each `Run` of them are neighbours in one sequence, whose pages are
/// scattered.
template <bool GroupedWithWindow, int64_t Run = 2>
PagedAttention paged_attention(Maker& m) {
  constexpr int64_t kPageSize = 16;
  const CaseShape& s = m.s;
  AttentionShape shape = GroupedWithWindow ? m.grouped_attention() : m.attention();
  if (GroupedWithWindow) shape.window = s.seq / 3 + 1;
  const Tensor positions = host_tensor({s.batch}, DType::kI32);
  const Tensor tables = host_tensor({s.batch, s.seq / kPageSize + 1}, DType::kI32);
  const int64_t pages = ceil_div(s.batch, Run) * tables.cols();
  const Random order = m.next_random();
  for (int64_t row = 0; row < s.batch; ++row) {
    positions.as<int32_t>()[row] =
        static_cast<int32_t>(std::max<int64_t>(s.seq - 1 - row / Run, 0) + row % Run);
    for (int64_t i = 0; i < tables.cols(); ++i) {
      tables.as<int32_t>()[row * tables.cols() + i] =
          static_cast<int32_t>(permuted(row / Run * tables.cols() + i, pages, order));
    }
  }
  return {m.normal({s.batch, 1, shape.qkv_width()}),
          m.upload(positions),
          m.upload(tables),
          m.normal({pages, kPageSize, 2 * shape.kv_width()}),
          m.blank({s.batch, 1, shape.query_width()}),
          shape};
}

template <bool Rotary, bool GroupedWithWindow>
PagedDecodeAttention decoding(Maker& m) {
  const PagedAttention plain = paged_attention<GroupedWithWindow, 1>(m);
  if (!Rotary || plain.shape.head_size % 2 != 0) return {plain};
  return {plain, m.uniform({plain.shape.head_size / 2}), GroupedWithWindow ? 1.25F : 1};
}

const Registration<Case> kCases([] {
  return std::vector{make_case(paged_attention<false>),
                     make_case(paged_attention<true>, "grouped, window"),
                     make_case(decoding<false, false>), make_case(decoding<true, false>, "rope"),
                     make_case(decoding<true, true>, "rope, grouped, window")};
});

}  // namespace

}  // namespace kiln::lab
