#include "cuda/kernels/pack.cuh"
#include "ops/add_columns.h"

namespace kiln::cuda {
namespace {

template <class From, class To, int W>
__global__ void __launch_bounds__(1024)
    add_columns_kernel(To* y, const From* x, int64_t y_cols, int64_t x_cols, int64_t rows,
                       int64_t count) {
  await_previous_kernel();
  const int64_t row = thread_index() * W / count;
  const int64_t back = count - thread_index() * W % count;
  if (row >= rows) return;
  To* to = y + (row + 1) * y_cols - back;
  Floats<W> sum = Pack<To, W>::load(to).floats();
  sum += Pack<From, W>::load(x + (row + 1) * x_cols - back).floats();
  Pack<To, W>::of(sum).store(to);
}

bool add_columns(Launch& launch, const AddColumns& op) {
  constexpr int kWide = 4;
  const bool packed = op.count % kWide == 0 && rows_are_packed(op.x) && rows_are_packed(op.y);
  const int threads = launch.block_size(256);
  const Grid grid{ceil_div(op.x.rows() * op.count / (packed ? kWide : 1), threads), threads, 0,
                  Start::kEarly};
  dispatch(op.x.dtype(), [&]<class From>(From) {
    dispatch(op.y.dtype(), [&]<class To>(To) {
      launch(packed ? add_columns_kernel<From, To, kWide> : add_columns_kernel<From, To, 1>, grid,
             op.y.as<To>(), op.x.as<From>(), op.y.cols(), op.x.cols(), op.x.rows(), op.count);
    });
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", add_columns, {"count"})});
});

}  // namespace
}  // namespace kiln::cuda
