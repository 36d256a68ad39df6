#include "llmc/checkpoint.h"

#include <algorithm>
#include <deque>
#include <ranges>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/parse.h"
#include "data/paths.h"
#include "formats/llmc_model.h"
#include "formats/model_source.h"
#include "system/log.h"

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
Path state_path(const Path& folder, int64_t step, int64_t rank) {
  return folder / fmt::format("state_{:08}_{:05}.bin", step, rank);
}
Path done_path(const Path& folder, int64_t step) {
  return folder / fmt::format("{}{:08}", kDonePrefix, step);
}

Tensor slice_for(const Tensor& tensor, int64_t rank, int64_t ranks) {
  return tensor.slice(rank * (tensor.size() / ranks), tensor.size() / ranks);
}

/// From the slices of each rank, or from one whole copy.
WeightSource joined(const std::vector<Tensor>& slices, const Config& config) {
  std::map<int64_t, Span> spans;
  for (const auto& [parameter, span] : llmc_layout(config, config.padded_vocab()))
    spans[parameter.index] = span;
  return {config, [slices, spans](const Parameter& parameter) {
            const Span span = spans.at(parameter.index);
            const int64_t ranks = std::ssize(slices);
            const Tensor padded = host_tensor({span.count});
            for (int64_t rank = 0; rank < ranks; ++rank) {
              convert_on_host(slices[rank].slice(span.first / ranks, span.count / ranks),
                              slice_for(padded, rank, ranks));
            }
            return padded.slice(0, parameter.shape.size()).reshape(parameter.shape);
          }};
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

Header read_header(const MappedFile& file) {
  const auto header =
      same_bits<Header>(LlmcHeader::read(file, kMagic, "an llm.c training state").words);
  if (header.version != 1 || header.step < 0) {
    reject("{} has version {} and step {}; expected version 1 and a step from 0 on", file.name(),
           header.version, header.step);
  }
  return header;
}

struct State {
  std::map<Part, Tensor> stored;
  Bookmark bookmark;
};

/// Each of its tensors has `count` values.
State read_state(const MappedFile& file, int64_t count) {
  const Header header = read_header(file);
  Body body(file);
  State state;
  for (const Part part : {Part::kExpAvg, Part::kExpAvgSq, Part::kMaster}) {
    if (part != Part::kMaster || header.has_master != 0)
      state.stored[part] = body.take(count, DType::kF32);
  }
  state.bookmark = {
      read_place(header, body, file.name()), {header.rounding}, {header.rounding_at_update}};
  body.expect_end();
  return state;
}

/// The header does not record the ZeRO stage. Only the size shows it.
bool holds_slices(const MappedFile& file, const Config& config, int ranks) {
  if (ranks == 1 || !splits_evenly(config, ranks)) return false;
  try {
    read_state(file, llmc_element_count(config, config.padded_vocab()) / ranks);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

Bookmark Bookmark::at_start(int rank) {
  Bookmark bookmark;
  bookmark.rounding.state += rank;
  bookmark.rounding_at_update = bookmark.rounding;
  return bookmark;
}

std::string Bookmark::packed() const {
  std::string bytes(bytes_of_value(Header{.shuffles = loader.shuffles ? 1 : 0,
                                          .rounding = rounding.state,
                                          .rounding_at_update = rounding_at_update.state,
                                          .shard = loader.shard,
                                          .sample = loader.sample}));
  if (!loader.shuffles) return bytes;
  for (const std::vector<int32_t>* order : {&loader.shard_order, &loader.sample_order})
    bytes.append(bytes_of_value(std::ssize(*order))).append(bytes_of(std::span(*order)));
  return bytes.append(bytes_of_value(loader.twister));
}

// Each tensor's size is a multiple of the channels, and a LayerNorm's is just that.
bool splits_evenly(const Config& config, int64_t ranks) { return config.channels % ranks == 0; }

void write_checkpoint(const Snapshot& snapshot, const std::vector<std::string>& bookmarks,
                      StateLayout layout, const Path& folder) {
  const auto ranks = static_cast<int32_t>(bookmarks.size());
  std::deque<FileWriter> states;
  for (int32_t rank = 0; rank < ranks; ++rank) {
    Header header;
    bookmarks[rank].copy(reinterpret_cast<char*>(&header), sizeof header);
    header.ranks = ranks;
    header.rank = rank;
    header.has_master = layout.with_master ? 1 : 0;
    header.step = static_cast<int32_t>(snapshot.steps);
    states.emplace_back(state_path(folder, snapshot.steps, rank), IfTaken::kReplace)
        .write(bytes_of_value(header));
  }
  for (const Part part : {Part::kExpAvg, Part::kExpAvgSq, Part::kMaster}) {
    if (part == Part::kMaster && !layout.with_master) continue;
    for (const LlmcPlace& place :
         llmc_layout(snapshot.config(), snapshot.config().padded_vocab())) {
      const Tensor tensor =
          padded_for_llmc(snapshot.read(part, place.parameter), place, DType::kF32);
      for (int32_t rank = 0; rank < ranks; ++rank)
        states[rank].write(layout.is_split ? slice_for(tensor, rank, ranks) : tensor);
    }
  }
  for (int32_t rank = 0; rank < ranks; ++rank) {
    states[rank].write(std::string_view(bookmarks[rank]).substr(sizeof(Header)));
    states[rank].close();
  }
  std::filesystem::remove(
      done_path(folder, snapshot.steps));  // Of a damaged one that is being replaced.
  // The states come first, since they show whose the model file is if the marker never follows.
  for (FileWriter& state : states) state.commit();
  write_llmc_model(snapshot.weights(snapshot.has_rounded ? Part::kRounded : Part::kMaster),
                   snapshot.has_rounded ? DType::kBF16 : DType::kF32,
                   model_path(folder, snapshot.steps), IfTaken::kReplace);
  write_file(done_path(folder, snapshot.steps), "");
}

void remove_checkpoint(const Path& folder, int64_t step, int ranks) {
  if (!std::filesystem::remove(done_path(folder, step))) return;
  std::filesystem::remove(model_path(folder, step));
  for (int rank = 0; rank < ranks; ++rank) std::filesystem::remove(state_path(folder, step, rank));
}

void check_names_are_free(const Path& folder, int64_t start, int64_t end) {
  constexpr std::size_t kPrefixLength = 6;  // Of both "model_" and "state_".
  for (const Path& file : std::filesystem::directory_iterator(folder)) {
    const std::string name = file.filename();
    if (name.size() < kPrefixLength) continue;
    const int64_t step = parse_exactly<int64_t>(name.substr(kPrefixLength, 8)).value_or(-1);
    const Path state = state_path(folder, step, 0);
    if (step <= start || step > end || (file != state && file != model_path(folder, step)))
      continue;
    if (status_of(done_path(folder, step)) ||
        (status_of(state) && magic_of(MappedFile(state)) == kMagic))
      continue;
    reject(
        "-o {}: the run may need the name {}, and that file is no part of a checkpoint; move "
        "it, or choose another folder",
        folder.string(), name);
  }
}

SavedRun read_checkpoint(const Path& folder, int64_t step, int rank, int ranks) {
  const MappedFile model_file(model_path(folder, step));
  const WeightSource model = checked_finite(open_llmc_model(model_file), model_file.name());
  const Config& config = model.config;
  const ParameterTable table(config);
  std::vector files{MappedFile(state_path(folder, step, 0))};
  const Header first = read_header(files[0]);
  if (first.ranks != ranks) return {{table, first.step}, {}, files[0].name(), first.ranks};

  const bool is_split = holds_slices(files[0], config, ranks);
  const int64_t count = llmc_element_count(config, config.padded_vocab()) / (is_split ? ranks : 1);
  std::map<Part, std::vector<Tensor>> slices;
  Bookmark bookmark;
  for (int owner = 0; owner < ranks; ++owner) {
    const MappedFile& file =
        owner == 0 ? files[0] : files.emplace_back(state_path(folder, step, owner));
    if (const Header header = read_header(file); header.ranks != ranks || header.rank != owner ||
                                                 header.step != first.step ||
                                                 header.has_master != first.has_master) {
      reject("{} is not rank {}'s file of the same checkpoint as {}", file.name(), owner,
             files[0].name());
    }
    const State state = read_state(file, count);
    if (owner == rank) bookmark = state.bookmark;
    if (owner > 0 && !is_split) continue;  // Its tensors are copies of rank 0's.
    for (const auto& [part, tensor] : state.stored) {
      if (!is_all_finite(tensor))
        reject("{} is damaged: it has values that are not finite", file.name());
      file.release_pages();
      slices[part].push_back(tensor);
    }
  }
  std::map<Part, WeightSource> sources;
  for (const auto& [part, of_ranks] : slices) sources[part] = joined(of_ranks, config);
  const auto read = [=](Part part, const Parameter& parameter) {
    Tensor tensor = (sources.contains(part) ? sources.at(part) : model).read(parameter);
    for (const MappedFile& file : files) file.release_pages();
    return tensor;
  };
  const uint32_t checksum = ranks > 1 ? crc32_of(model_file.text()) : 0;
  // Reading the model rejects values that are not finite, while an older checkpoint can still
  // serve.
  for (const Parameter& parameter : table.parameters) std::ignore = model.read(parameter);
  return {{table, first.step, true, read}, bookmark, files[rank].name(), ranks, checksum};
}

bool has_checkpoint(const Path& folder) { return !numbered_entries(folder, kDonePrefix).empty(); }

std::optional<SavedRun> newest_checkpoint(const Path& folder, int rank, int ranks) {
  const std::map<int64_t, Path> markers = numbered_entries(folder, kDonePrefix);
  for (const auto& [step, marker] : std::views::reverse(markers)) {
    try {
      return read_checkpoint(folder, step, rank, ranks);
    } catch (const InputError& error) {
      log_line(fmt::format("kiln: warning: passing over step {}: {}", step, error.what()));
    }
  }
  if (!markers.empty()) reject("-o {}: all of its checkpoints are damaged", folder.string());
  return std::nullopt;
}

}  // namespace kiln::llmc
