// Flash decoding: a row's keys are cut into chunks, each chunk gets a softmax of its own, and the
// chunks' results are then weighed together. So threads can share one row, and each reads whole
// tokens in the order in which they lie in memory.

#include "cpu/cached_attention.h"

#include <omp.h>

#include <cmath>
#include <span>
#include <vector>

#include "cpu/simd.h"
#include "cpu/vector_register.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kChunk = 64;
constexpr int kLanes = 8;
/// Keys that are scored together, so that their sums need not wait for each other.
constexpr int kKeys = 4;

using Tokens = std::span<const float* const>;

/// scores[k] = query · the `size` values from `column` on in tokens[k]
[[gnu::always_inline]] inline void score_keys(const float* query, const float* const* tokens,
                                              int64_t column, int64_t size, float* scores) {
  std::array<Register<kLanes>, kKeys> sums{};
  const auto add_products = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
    Register<kLanes> q;
    q.load(query + at, count);
#pragma GCC unroll 4
    for (int k = 0; k < kKeys; ++k) {
      Register<kLanes> key;
      key.load(tokens[k] + column + at, count);
      sums[k].value += q.value * key.value;
    }
  };
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) add_products(at, kLanes);
  if (at < size) add_products(at, size - at);
#pragma GCC unroll 4
  for (int k = 0; k < kKeys; ++k) scores[k] = sums[k].sum();
}

/// y = Σ weights[t] · the values from `column` on in tokens[t], in `Count` registers of which each
/// takes `lanes` values.
template <int Count>
[[gnu::always_inline]] inline void weigh_values(const float* weights, Tokens tokens, int64_t column,
                                                int64_t lanes, float* y) {
  std::array<Register<kLanes>, Count> sums{};
  for (std::size_t t = 0; t < tokens.size(); ++t) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < Count; ++i) {
      Register<kLanes> values;
      values.load(tokens[t] + column + i * kLanes, lanes);
      sums[i].value += weights[t] * values.value;
    }
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < Count; ++i) sums[i].store(y + i * kLanes, lanes);
}

/// One row's attention, by chunk.
class Row {
 public:
  Row(const AttentionShape& shape, const float* qkv, std::vector<const float*> tokens)
      : s_(shape),
        qkv_(qkv),
        tokens_(std::move(tokens)),
        count_(std::ssize(tokens_)),
        largest_(chunks() * s_.heads),
        sums_(chunks() * s_.heads),
        outputs_(chunks() * s_.query_width()) {
    // The last group of keys is filled up with repeats, whose scores are not used.
    tokens_.resize(round_up(count_, kKeys), tokens_.back());
  }

  [[nodiscard]] int64_t chunks() const { return ceil_div(count_, kChunk); }

  /// Keeps, for each head, Σ e^(score − the chunk's largest score) · value over the chunk's tokens.
  void attend(int64_t chunk) {
    const int64_t first = chunk * kChunk;
    const int64_t count = std::min(kChunk, count_ - first);
    std::vector<float> scores(s_.heads * kChunk);
    for (int64_t t = 0; t < count; t += kKeys) {
      for (int64_t kv_head = 0; kv_head < s_.kv_heads; ++kv_head) {
        prefetch(first + t + kKeys, kv_head);
        for (int64_t head = kv_head * s_.group(); head < (kv_head + 1) * s_.group(); ++head) {
          score_keys(qkv_ + s_.query_column(head), &tokens_[first + t], kv_head * s_.head_size,
                     s_.head_size, &scores[head * kChunk + t]);
        }
      }
    }
    const Tokens tokens(&tokens_[first], count);
    const int64_t size = s_.head_size;
    for (int64_t head = 0; head < s_.heads; ++head) {
      float* weights = &scores[head * kChunk];
      const int64_t index = chunk * s_.heads + head;
      exponentiate(weights, count, index);
      const int64_t column = s_.kv_width() + head / s_.group() * size;
      float* y = &outputs_[index * size];
      int64_t at = 0;
      for (; at + 8 * int64_t{kLanes} <= size; at += 8 * int64_t{kLanes})
        weigh_values<8>(weights, tokens, column + at, kLanes, y + at);
      for (; at + kLanes <= size; at += kLanes)
        weigh_values<1>(weights, tokens, column + at, kLanes, y + at);
      if (at < size) weigh_values<1>(weights, tokens, column + at, size - at, y + at);
    }
  }

  /// Joins the chunks into one softmax: y = Σ (c · output) / Σ (c · sum) over the chunks, where
  /// c = e^(the chunk's largest score − the largest of all). `sinks` may be null.
  void combine(const float* sinks, float* row) const {
    for (int64_t head = 0; head < s_.heads; ++head) {
      float largest = sinks != nullptr ? sinks[head] : largest_[head];
      for (int64_t i = head; i < std::ssize(largest_); i += s_.heads)
        largest = std::max(largest, largest_[i]);
      float* y = row + head * s_.head_size;
      std::fill_n(y, s_.head_size, 0.0F);
      float sum = sinks != nullptr ? simd_exp(sinks[head] - largest) : 0;
      for (int64_t i = head; i < std::ssize(largest_); i += s_.heads) {
        const float factor = simd_exp(largest_[i] - largest);
        const float* output = &outputs_[i * s_.head_size];
        sum += factor * sums_[i];
#pragma omp simd
        for (int64_t c = 0; c < s_.head_size; ++c) y[c] += factor * output[c];
      }
#pragma omp simd
      for (int64_t c = 0; c < s_.head_size; ++c) y[c] /= sum;
    }
  }

 private:
  /// Asks for one head's keys and values in the group of tokens from `first` on.
  [[gnu::always_inline]] void prefetch(int64_t first, int64_t kv_head) const {
    for (int64_t t = first; t < std::min(first + kKeys, count_); ++t) {
      const float* keys = tokens_[t] + kv_head * s_.head_size;
      for (int64_t at = 0; at < s_.head_size; at += kCacheLine / sizeof(float)) {
        __builtin_prefetch(keys + at);
        __builtin_prefetch(keys + s_.kv_width() + at, 0, 2);
      }
    }
  }

  /// Turns each score s into e^(s / √size − m), where m is the largest s / √size, and keeps m and
  /// the results' sum at `index`. `sum_of_exps` and `exp_in_place` would compute each power twice.
  [[gnu::always_inline]] void exponentiate(float* scores, int64_t count, int64_t index) {
    const float scale = 1 / std::sqrt(static_cast<float>(s_.head_size));
    float largest = scores[0];
#pragma omp simd reduction(max : largest)
    for (int64_t t = 0; t < count; ++t) largest = scores[t] > largest ? scores[t] : largest;
    largest *= scale;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t t = 0; t < count; ++t) {
      scores[t] = simd_exp(scale * scores[t] - largest);
      sum += scores[t];
    }
    largest_[index] = largest;
    sums_[index] = sum;
  }

  AttentionShape s_;
  const float* qkv_;
  std::vector<const float*> tokens_;
  int64_t count_;
  std::vector<float> largest_, sums_;  ///< (chunks, heads)
  std::vector<float> outputs_;         ///< (chunks, heads, head size)
};

}  // namespace

void cached_attention(const AttentionShape& shape, const Tensor& qkv, const Tensor& positions,
                      const CachedToken& cached, const Tensor& sinks, const Tensor& y) {
  const int64_t rows = y.rows();
  const auto qkv_of = [&](int64_t row) { return qkv.as<float>() + row * shape.qkv_width(); };
  const auto* position = positions.as<int32_t>();
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(qkv_of(row) + shape.query_width(), 2 * shape.kv_width(),
                cached(row, position[row]));

  const auto attend_row = [&](int64_t row, bool on_all_threads) {
    std::vector<const float*> tokens;
    for (int64_t t = shape.first_key(position[row]); t <= position[row]; ++t)
      tokens.push_back(cached(row, t));
    Row work(shape, qkv_of(row), std::move(tokens));
#pragma omp parallel for if (on_all_threads && work.chunks() > 1)
    for (int64_t chunk = 0; chunk < work.chunks(); ++chunk) with_simd([&] { work.attend(chunk); });
    with_simd([&] { work.combine(sinks.as<float>(), y.as<float>() + row * shape.query_width()); });
  };
  // Rows differ in length, so it takes a few of them to keep a thread as busy as the others.
  if (rows < 2 * int64_t{omp_get_max_threads()}) {
    for (int64_t row = 0; row < rows; ++row) attend_row(row, true);
  } else {
#pragma omp parallel for schedule(dynamic)
    for (int64_t row = 0; row < rows; ++row) attend_row(row, false);
  }
}

}  // namespace kiln::cpu
