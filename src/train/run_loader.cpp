#include "train/run_loader.h"

namespace kiln {

RunLoader::RunLoader(const RunData& data, const Engine& engine) : mask_(data.document_mask) {
  const StepSettings& step = engine.state().settings;
  const Span own = engine.state().own_batches;
  if (data.examples) {
    examples_.emplace(data.examples->train, step.rows(), step.seq, step.seed);
  } else {
    text_.emplace(data.mixture, step.rows(), step.seq, step.seed,
                  Span{own.first * step.batch, own.count * step.batch});
  }
}

Batch RunLoader::batch(int64_t step) {
  if (examples_) return examples_->batch(step);
  const Batch rows = text_ ? Batch::of_rows(text_->rows(step)) : Batch();
  return mask_ ? mask_->applied_to(rows) : rows;
}

}  // namespace kiln
