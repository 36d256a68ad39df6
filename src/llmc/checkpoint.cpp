#include "llmc/checkpoint.h"

#include <algorithm>
#include <ranges>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/log.h"
#include "io/llmc_model.h"
#include "io/model_source.h"
#include "io/paths.h"

namespace kiln::llmc {
namespace {

using Part = Snapshot::Part;

constexpr int32_t kMagic = 20240527;
constexpr std::string_view kDonePrefix = "DONE_";

/// The words of the header.
struct Header {
  int32_t magic = kMagic, version = 1, ranks = 1, rank = 0, has_master = 0, shuffles = 0;
  std::array<int32_t, 4> gap_before_step{};
  int32_t step = 0;
  std::array<int32_t, 9> gap_before_rounding{};
  uint64_t rounding = 0, rounding_at_update = 0;
  std::array<int32_t, 6> gap_before_place{};
  int64_t shard = 0, sample = 0;
  std::array<int32_t, 222> rest{};
};
static_assert(sizeof(Header) == LlmcHeader::kBytes);

Path model_path(const Path& folder, int64_t step) {
  return folder / fmt::format("model_{:08}.bin", step);
}
Path state_path(const Path& folder, int64_t step) {
  return folder / fmt::format("state_{:08}_00000.bin", step);
}
Path done_path(const Path& folder, int64_t step) {
  return folder / fmt::format("{}{:08}", kDonePrefix, step);
}

template <class T>
void write_value(FileWriter& writer, const T& value) {
  writer.write(bytes_of(std::span(&value, 1)));
}

/// Takes the body of a state file apart, in order.
class Body {
 public:
  explicit Body(const MappedFile& file) : file_(file) {}

  Tensor take(int64_t count, DType dtype) {
    Tensor tensor = file_.view(offset_, {count}, dtype);
    offset_ += tensor.bytes();
    return tensor;
  }

  template <class T>
  T take_value() {
    T value;
    std::memcpy(static_cast<void*>(&value), take(sizeof(T), DType::kU8).data(), sizeof(T));
    return value;
  }

  std::vector<int32_t> take_order(std::string_view what) {
    const auto count = take_value<int64_t>();
    if (count < 1 || count > file_.size())
      reject("{} is damaged: it counts {} {}", file_.name(), count, what);
    const std::span<int32_t> order = elements<int32_t>(take(count, DType::kI32));
    if (std::any_of(order.begin(), order.end(),
                    [&](int32_t item) { return item < 0 || item >= count; })) {
      reject("{} is damaged: its order of {} {} has one outside them", file_.name(), count, what);
    }
    return {order.begin(), order.end()};
  }

  void expect_end() const {
    if (offset_ != file_.size())
      reject("{} belongs to another model: expected {} bytes, found {}", file_.name(), offset_,
             file_.size());
  }

 private:
  const MappedFile& file_;
  int64_t offset_ = LlmcHeader::kBytes;
};

LoaderPlace read_place(const Header& header, Body& body, const std::string& source) {
  LoaderPlace place{header.shard, header.sample, header.shuffles != 0};
  if (place.shuffles) {
    place.shard_order = body.take_order("shards");
    place.sample_order = body.take_order("samples");
    place.twister = body.take_value<Twister>();
  }
  if (place.shard < 0 || place.shard > INT32_MAX || place.sample < 0 || !place.twister.is_valid()) {
    reject("{} is damaged: its place in the data is impossible", source);
  }
  return place;
}

}  // namespace

void write_checkpoint(const Snapshot& snapshot, const Bookmark& bookmark, bool with_master,
                      const Path& folder) {
  const LoaderPlace& place = bookmark.loader;
  FileWriter writer(state_path(folder, snapshot.steps));
  write_value(writer, Header{.has_master = with_master ? 1 : 0,
                             .shuffles = place.shuffles ? 1 : 0,
                             .step = static_cast<int32_t>(snapshot.steps),
                             .rounding = bookmark.rounding.state,
                             .rounding_at_update = bookmark.rounding_at_update.state,
                             .shard = place.shard,
                             .sample = place.sample});
  for (const Part part : {Part::kMean, Part::kSquare, Part::kMaster}) {
    if (part != Part::kMaster || with_master)
      write_llmc_layout(snapshot.part(part), DType::kF32, writer);
  }
  if (place.shuffles) {
    for (const std::vector<int32_t>* order : {&place.shard_order, &place.sample_order}) {
      write_value(writer, std::ssize(*order));
      writer.write(bytes_of(std::span(*order)));
    }
    write_value(writer, place.twister);
  }
  writer.close();
  std::filesystem::remove(
      done_path(folder, snapshot.steps));  // Of a damaged one that is being replaced.
  write_llmc_model(snapshot.part(snapshot.has_rounded ? Part::kRounded : Part::kMaster),
                   snapshot.has_rounded ? DType::kBF16 : DType::kF32,
                   model_path(folder, snapshot.steps));
  writer.commit();
  write_file(done_path(folder, snapshot.steps), "");
}

void remove_checkpoint(const Path& folder, int64_t step) {
  for (const auto path : {done_path, model_path, state_path})
    std::filesystem::remove(path(folder, step));
}

SavedRun read_checkpoint(const Path& model, const Path& state) {
  const MappedFile model_file(model);
  const Config config = read_llmc_config(model_file);
  const MappedFile file(state);
  const auto header =
      same_bits<Header>(LlmcHeader::read(file, kMagic, "an llm.c training state").words);
  if (header.version != 1 || header.step < 0) {
    reject("{} has version {} and step {}; expected version 1 and a step from 0 on", file.name(),
           header.version, header.step);
  }
  if (header.ranks != 1) return {{config, header.step}, {}, file.name(), header.ranks};

  Body body(file);
  std::map<Part, Tensor> stored;
  for (const Part part : {Part::kMean, Part::kSquare, Part::kMaster}) {
    if (part == Part::kMaster && header.has_master == 0) continue;
    stored[part] = body.take(llmc_element_count(config, config.padded_vocab()), DType::kF32);
    if (!is_all_finite(stored[part]))
      reject("{} is damaged: it has values that are not finite", file.name());
    file.release_pages();
  }
  const Bookmark bookmark{
      read_place(header, body, file.name()), {header.rounding}, {header.rounding_at_update}};
  body.expect_end();
  const auto part = [=](Part which) {
    Weights weights = stored.contains(which) ? weights_from_llmc_layout(stored.at(which), config,
                                                                        config.padded_vocab())
                                             : read_llmc_model(model_file);
    file.release_pages();
    model_file.release_pages();
    return weights;
  };
  check_finite(part(Part::kRounded), model_file.name());
  return {{config, header.step, true, part}, bookmark, file.name()};
}

bool has_checkpoint(const Path& folder) { return !numbered_entries(folder, kDonePrefix).empty(); }

std::optional<SavedRun> newest_checkpoint(const Path& folder) {
  const std::map<int64_t, Path> markers = numbered_entries(folder, kDonePrefix);
  for (const auto& [step, marker] : std::views::reverse(markers)) {
    try {
      return read_checkpoint(model_path(folder, step), state_path(folder, step));
    } catch (const InputError& error) {
      log_line(fmt::format("kiln: warning: passing over step {}: {}", step, error.what()));
    }
  }
  if (!markers.empty()) reject("-o {}: all of its checkpoints are damaged", folder.string());
  return std::nullopt;
}

}  // namespace kiln::llmc
