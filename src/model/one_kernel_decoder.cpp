#include "model/one_kernel_decoder.h"

#include "ops/decode.h"

namespace kiln {

Tensor decode_in_one_kernel(Ops& op, const Batch& batch, const Tensor& x,
                            const std::function<Tensor(Ops&)>& logits_by) {
  Arena no_memory;
  Executor tracer(op.executor().backend(), no_memory, {.dry = true});
  std::vector<Op> trace;
  Ops tracing(tracer, op.pass(), &trace);
  const Shape shape = logits_by(tracing).shape();
  std::vector<DecodeStage> stages = stages_of(trace);
  if (stages.empty()) return logits_by(op);
  Tensor logits = op.allocate(shape, DType::kF32);
  op.run(DecodeModel{x, batch.positions, logits, std::move(stages), batch.page_tables});
  return logits;
}

}  // namespace kiln
