#include "ops/paged_attention.h"

#include "lab/cases/maker.h"

namespace kiln::lab {
namespace {

template <bool GroupedWithWindow, int64_t Run = 2>
PagedAttention paged_attention(Maker& m) {
  const CaseShape& s = m.s;
  AttentionShape shape = GroupedWithWindow ? m.grouped_attention() : m.attention();
  if (GroupedWithWindow) shape.window = s.seq / 3 + 1;
  const PagedRows rows = m.paged_rows(Run);
  return {m.normal({s.batch, 1, shape.qkv_width()}),
          rows.positions,
          rows.tables,
          m.normal({rows.pages, PagedRows::kPageSize, 2 * shape.kv_width()}),
          m.blank({s.batch, 1, shape.query_width()}),
          shape,
          GroupedWithWindow ? m.normal({shape.heads}, 2, 1, DType::kF32) : Tensor()};
}

template <bool Rotary, bool GroupedWithWindow>
PagedDecodeAttention decoding(Maker& m) {
  const PagedAttention plain = paged_attention<GroupedWithWindow, 1>(m);
  if (!Rotary || plain.shape.head_size % 2 != 0) return {plain};
  return {plain, m.uniform({plain.shape.head_size / 2}), GroupedWithWindow ? 1.25F : 1};
}

PagedDecodeAttention decoding_with_norms(Maker& m) {
  PagedDecodeAttention op = decoding<true, true>(m);
  if (!op.frequencies) return op;
  op.q_weight = m.norm_weight(op.plain.shape.head_size);
  op.k_weight = m.norm_weight(op.plain.shape.head_size);
  op.epsilon = 0.1F;
  return op;
}

PagedAttention in_fp8(Maker& m, PagedAttention op) {
  op.cache = m.normal(op.cache.shape(), 1, 0, DType::kE4M3);
  return op;
}

PagedAttention with_fp8_cache(Maker& m) { return in_fp8(m, paged_attention<true>(m)); }

PagedDecodeAttention decoding_with_fp8_cache(Maker& m) {
  PagedDecodeAttention op = decoding_with_norms(m);
  op.plain = in_fp8(m, op.plain);
  return op;
}

const Registration<Case> kCases([] {
  return std::vector{make_case(paged_attention<false>),
                     make_case(paged_attention<true>, "grouped, window"),
                     make_case(with_fp8_cache, "fp8 cache"),
                     make_case(decoding<false, false>),
                     make_case(decoding<true, false>, "rope"),
                     make_case(decoding<true, true>, "rope, grouped, window"),
                     make_case(decoding_with_norms, "norms, rope, grouped, window"),
                     make_case(decoding_with_fp8_cache, "fp8 cache")};
});

}  // namespace

}  // namespace kiln::lab
