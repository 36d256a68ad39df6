#include "formats/safetensors.h"

#include <fmt/format.h>

#include "core/host_tensor.h"
#include "formats/fp16.h"
#include "formats/gguf/dtype.h"
#include "system/json.h"

namespace kiln {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kPiece = 1 << 20;  // No more elements of a file are in memory at a time.

int64_t width_of(const std::string& stored, DType wanted) {
  if (wanted == DType::kI32) return stored == "I32" ? 4 : 0;
  if (wanted == DType::kBF16) return stored == "BF16" ? 2 : 0;
  if (stored == "F16" || stored == "BF16") return 2;
  return stored == "F32" ? 4 : 0;
}

/// Early writers did not pad the header, so `from` may have any alignment.
void widen(const char* from, int64_t count, bool is_fp16, float* to) {
#pragma omp parallel for if (count > 65536)
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, from + 2 * i, 2);
    to[i] = is_fp16 ? from_fp16(bits) : from_bf16(bits);
  }
}

/// A tensor that is yet to be written.
struct Pending {
  std::string name, dtype;
  std::vector<int64_t> extents;
  int64_t bytes = 0;
  int64_t width = 0;  ///< Of an element.
  std::function<void(FileWriter&)> write;
};

Pending pending_values(const LazyTensor& tensor) {
  const int64_t width = tensor.dtype == HfDtype::kF32 ? 4 : 2;
  const auto write = [&tensor](FileWriter& writer) {
    const Tensor values = with_dtype(tensor.make().reshape(tensor.shape),
                                     tensor.dtype == HfDtype::kBf16 ? DType::kBF16 : DType::kF32);
    if (tensor.dtype == HfDtype::kF16) {
      writer.write(gguf::encode(values, gguf::Dtype::kF16, tensor.name));
    } else {
      writer.write(values);
    }
  };
  return {tensor.name,
          std::string(kSafetensorsDtypeNames.at(static_cast<std::size_t>(tensor.dtype))),
          extents_of(tensor.shape),
          tensor.shape.size() * width,
          width,
          write};
}

Pending pending_bytes(const OtherParts::RawTensor& tensor) {
  int64_t width = tensor.bytes.size();
  for (const int64_t extent : tensor.extents) width /= std::max<int64_t>(extent, 1);
  return {tensor.name,    tensor.dtype,
          tensor.extents, tensor.bytes.size(),
          width,          [&tensor](FileWriter& writer) { writer.write(tensor.bytes); }};
}

}  // namespace

std::vector<int64_t> extents_of(const Shape& shape) {
  std::vector<int64_t> extents(shape.rank());
  for (int axis = 0; axis < shape.rank(); ++axis) extents[axis] = shape[axis];
  return extents;
}

SafetensorsReader::SafetensorsReader(const std::vector<Path>& paths)
    : source_(paths.size() == 1 ? paths[0] : paths.at(0).parent_path()) {
  for (const Path& path : paths) add_file(MappedFile(path));
}

void SafetensorsReader::add_file(const MappedFile& file) {
  constexpr int64_t kLongestHeader = 100'000'000;  // The format's own limit.
  int64_t length = -1;
  if (file.size() >= kLengthBytes) std::memcpy(&length, file.text().data(), kLengthBytes);
  if (length < 2 || length > std::min(kLongestHeader, file.size() - kLengthBytes)) {
    reject("{} is not a whole safetensors file: {}", file.name(), file.opening());
  }
  const int64_t body = kLengthBytes + length;
  read_json_object(
      file.text().substr(kLengthBytes, length), file.name(), [&](const ParsedJson& json) {
        for (const auto& [name, value] : json.items()) {
          if (name == "__metadata__") continue;
          const auto count = [&, field = name](const ParsedJson& number) {
            return whole_number(number, 0, INT64_MAX, file.name(), "a size of " + field);
          };
          const int64_t begin = count(value.at("data_offsets").at(0));
          const int64_t end = count(value.at("data_offsets").at(1));
          if (end < begin || end > file.size() - body) {
            reject("{} is cut short or damaged: {} lies at bytes {} to {} of {}", file.name(), name,
                   begin, end, file.size() - body);
          }
          std::vector<int64_t> extents;
          for (const ParsedJson& extent : value.at("shape")) extents.push_back(count(extent));
          entries_.emplace(name, Entry{file, value.at("dtype").get<std::string>(), extents,
                                       body + begin, end - begin});
        }
      });
}

const SafetensorsReader::Entry& SafetensorsReader::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) reject("{} has no tensor {}", source_, name);
  return found->second;
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> all;
  all.reserve(entries_.size());
  for (const auto& [name, found] : entries_) all.push_back(name);
  return all;
}

Shape SafetensorsReader::shape_of(const std::string& name) const {
  const std::vector<int64_t>& extents = entry(name).extents;
  if (extents.size() == 1) return {extents[0]};
  if (extents.size() == 2) return {extents[0], extents[1]};
  if (extents.size() == 3) return {extents[0], extents[1], extents[2]};
  reject("{}: {} has {} axes, expected 1 to 3", source_, name, extents.size());
}

void SafetensorsReader::check(const std::string& name, const Shape& shape, DType dtype) const {
  const Entry& found = entry(name);
  const int64_t width = width_of(found.dtype, dtype);
  if (width == 0) {
    reject("{}: {} is {}, expected {}", found.file.name(), name, found.dtype,
           dtype == DType::kI32 ? "I32" : "F32, F16 or BF16");
  }
  const bool is_scalar = found.extents.empty() && shape.size() == 1;
  if ((!is_scalar && found.extents != extents_of(shape)) || found.bytes != shape.size() * width) {
    reject("{}: {} is ({}) in {} bytes, expected {} in {}", found.file.name(), name,
           fmt::join(found.extents, ", "), found.bytes, to_string(shape), shape.size() * width);
  }
}

void SafetensorsReader::read_part(const Entry& entry, int64_t width, int64_t first,
                                  const Tensor& into) {
  const char* from =
      entry.file.view(entry.offset + first * width, {into.size() * width}, DType::kU8).as<char>();
  if (width < size_of(into.dtype())) {
    widen(from, into.size(), entry.dtype == "F16", into.as<float>());
  } else {
    std::memcpy(into.data(), from, into.bytes());
  }
  entry.file.release_pages();
}

void SafetensorsReader::read(const std::string& name, const Tensor& into) const {
  check(name, into.shape(), into.dtype());
  const Entry& found = entry(name);
  for (int64_t first = 0; first < into.size(); first += kPiece) {
    read_part(found, found.bytes / into.size(), first,
              into.flat().slice(first, std::min(kPiece, into.size() - first)));
  }
}

Tensor SafetensorsReader::read(const std::string& name, const Shape& shape) const {
  Tensor tensor = host_tensor(shape, entry(name).dtype == "BF16" ? DType::kBF16 : DType::kF32);
  read(name, tensor);
  return tensor;
}

bool SafetensorsReader::are_equal(const std::string& one, const std::string& other,
                                  const Shape& shape) const {
  check(one, shape);
  check(other, shape);
  for (int64_t first = 0; first < shape.size(); first += kPiece) {
    const auto piece_of = [&](const Entry& found) {
      Tensor piece = host_tensor({std::min(kPiece, shape.size() - first)});
      read_part(found, found.bytes / shape.size(), first, piece);
      return piece;
    };
    const Tensor a = piece_of(entry(one));
    if (std::memcmp(a.data(), piece_of(entry(other)).data(), a.bytes()) != 0) return false;
  }
  return true;
}

OtherParts::RawTensor SafetensorsReader::raw(const std::string& name) const {
  const Entry& found = entry(name);
  return {name, found.dtype, found.extents,
          found.bytes > 0 ? found.file.view(found.offset, {found.bytes}, DType::kU8) : Tensor()};
}

void write_safetensors(const std::vector<LazyTensor>& tensors, const Path& path,
                       const std::vector<OtherParts::RawTensor>& raw) {
  std::vector<Pending> all(tensors.size());
  std::ranges::transform(tensors, all.begin(), pending_values);
  std::ranges::transform(raw, std::back_inserter(all), pending_bytes);
  // The format allows no gaps, so the widest elements go first, and each tensor is aligned.
  std::ranges::stable_sort(all, std::greater(), &Pending::width);
  Json header{{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const Pending& tensor : all) {
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.extents},
                           {"data_offsets", {offset, offset + tensor.bytes}}};
    offset += tensor.bytes;
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const auto length = same_bits<std::array<char, kLengthBytes>>(std::ssize(text));

  FileWriter writer(path);
  writer.write({length.data(), length.size()});
  writer.write(text);
  for (const Pending& tensor : all) tensor.write(writer);
  writer.commit();
}

}  // namespace kiln
