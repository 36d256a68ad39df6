#include "io/safetensors.h"

#include <fmt/format.h>

#include "core/host_tensor.h"
#include "io/json.h"

namespace kiln {
namespace {

constexpr int64_t kLengthBytes = 8;

std::vector<int64_t> extents_of(const Shape& shape) {
  std::vector<int64_t> extents(shape.rank());
  for (int axis = 0; axis < shape.rank(); ++axis) extents[axis] = shape[axis];
  return extents;
}

}  // namespace

SafetensorsReader::SafetensorsReader(const Path& path) : file_(path) {
  int64_t length = -1;
  if (file_.size() >= kLengthBytes) std::memcpy(&length, file_.text().data(), kLengthBytes);
  if (length < 2 || length > file_.size() - kLengthBytes) {
    reject("{} is not a whole safetensors file: {}", file_.name(), file_.opening());
  }
  const int64_t body = kLengthBytes + length;
  read_json_object(file_.text().substr(kLengthBytes, length), file_.name(), [&](const Json& json) {
    for (const auto& [name, value] : json.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = value.at("data_offsets").get<std::pair<int64_t, int64_t>>();
      if (begin < 0 || end < begin || end > file_.size() - body) {
        reject("{} is cut short or damaged: {} lies at bytes {} to {} of {}", file_.name(), name,
               begin, end, file_.size() - body);
      }
      entries_[name] = {value.at("dtype").get<std::string>(),
                        value.at("shape").get<std::vector<int64_t>>(), body + begin, end - begin};
    }
  });
}

const SafetensorsReader::Entry& SafetensorsReader::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) reject("{} has no tensor {}", file_.name(), name);
  return found->second;
}

Shape SafetensorsReader::shape_of(const std::string& name) const {
  const std::vector<int64_t>& extents = entry(name).extents;
  if (extents.size() == 1) return {extents[0]};
  if (extents.size() == 2) return {extents[0], extents[1]};
  reject("{}: {} has {} axes, expected 1 or 2", file_.name(), name, extents.size());
}

Tensor SafetensorsReader::read(const std::string& name, const Shape& shape) const {
  static const std::map<std::string, DType> dtypes{
      {"F32", DType::kF32}, {"BF16", DType::kBF16}, {"I32", DType::kI32}};
  const Entry& found = entry(name);
  if (!dtypes.contains(found.dtype)) {
    reject("{}: {} is {}, expected F32 or BF16", file_.name(), name, found.dtype);
  }
  const DType dtype = dtypes.at(found.dtype);
  if (found.extents != extents_of(shape) || found.bytes != shape.size() * size_of(dtype)) {
    reject("{}: {} is ({}) in {} bytes, expected {} in {}", file_.name(), name,
           fmt::join(found.extents, ", "), found.bytes, to_string(shape),
           shape.size() * size_of(dtype));
  }
  Tensor mapped = file_.view(found.offset, shape, dtype);
  if (found.offset % size_of(dtype) == 0) return mapped;
  Tensor aligned = host_tensor(shape, dtype);  // Early writers did not pad the header.
  convert_on_host(mapped, aligned);
  return aligned;
}

void write_safetensors(const std::vector<LazyTensor>& tensors, const Path& path) {
  Json header{{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const LazyTensor& tensor : tensors) {
    const int64_t end = offset + tensor.shape.size() * size_of(DType::kF32);
    header[tensor.name] = {
        {"dtype", "F32"}, {"shape", extents_of(tensor.shape)}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const auto length = same_bits<std::array<char, kLengthBytes>>(std::ssize(text));

  FileWriter writer(path);
  writer.write({length.data(), length.size()});
  writer.write(text);
  for (const LazyTensor& tensor : tensors) {
    writer.write(with_dtype(tensor.make().reshape(tensor.shape), DType::kF32));
  }
  writer.commit();
}

}  // namespace kiln
