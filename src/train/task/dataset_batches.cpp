#include "train/task/dataset_batches.h"

#include "data/example_loader.h"

namespace kiln {
namespace {

/// Rows from anywhere in the text. Only this rank's own are read.
class TextBatches final : public BatchSource {
 public:
  TextBatches(const Dataset& data, const BatchShare& share)
      : loader_(data.mixture, share.rows, share.seq, share.seed, share.own_rows),
        mask_(data.document_mask) {}

  Batch batch(int64_t step) override {
    const Batch rows = Batch::of_rows(loader_.rows(step));
    return mask_ ? mask_->applied_to(rows) : rows;
  }

 private:
  Loader loader_;
  std::optional<DocumentMask> mask_;
};

/// Rows that are packed with whole chats or pairs.
class ExampleBatches final : public BatchSource {
 public:
  ExampleBatches(const Examples& examples, const BatchShare& share)
      : loader_(examples, share.rows, share.seq, share.seed) {}

  Batch batch(int64_t step) override { return loader_.batch(step); }

 private:
  ExampleLoader loader_;
};

}  // namespace

std::unique_ptr<BatchSource> batches_of(const Dataset& data, const BatchShare& share) {
  if (data.examples) return std::make_unique<ExampleBatches>(data.examples->train, share);
  return std::make_unique<TextBatches>(data, share);
}

}  // namespace kiln
