#include "cpu/simd.h"

#include <cmath>

namespace kiln::cpu {

ExpSum sum_of_exps(const float* x, int64_t count) {
  return with_simd([=] {
    float largest = x[0];
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < count; ++i) largest = x[i] > largest ? x[i] : largest;
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) sum += simd_exp(x[i] - largest);
    return ExpSum{largest, sum};
  });
}

float log_sum_exp(const float* x, int64_t count) {
  const auto [largest, sum] = sum_of_exps(x, count);
  return static_cast<float>(largest + std::log(sum));
}

void exp_in_place(float* x, int64_t count, float shift, float scale) {
  with_simd([=] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) x[i] = scale * simd_exp(x[i] - shift);
  });
}

void add_to(float* to, const float* from, int64_t count) {
  with_simd([=] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] += from[i];
  });
}

float dot(const float* a, const float* b, int64_t count) {
  return with_simd([=] {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
    return sum;
  });
}

}  // namespace kiln::cpu
