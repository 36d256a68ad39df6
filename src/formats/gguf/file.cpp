#include "formats/gguf/file.h"

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln::gguf {
namespace {

constexpr std::string_view kMagicAndVersion{"GGUF\3\0\0\0", 8};
constexpr int64_t kDataAlignment = 32;
constexpr uint32_t kArrayType = 9;
/// GGUF's number for the type of each of `Value`'s alternatives, or of its elements.
constexpr std::array<uint32_t, 7> kValueTypes{4, 6, 7, 8, 5, 6, 8};
constexpr std::size_t kFirstArray = 4;

/// A list of them starts with the innermost.
std::vector<int64_t> extents_of(const Shape& shape) {
  std::vector<int64_t> extents;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) extents.push_back(shape[axis]);
  return extents;
}

class HeaderWriter {
 public:
  template <class T>
  void put(const T& number) {
    bytes.append(bytes_of_value(number));
  }
  void put(const std::string& text) {
    put(uint64_t{text.size()});
    bytes += text;
  }
  template <class T>
  void put(const std::vector<T>& list) {
    put(uint64_t{list.size()});
    for (const T& element : list) put(element);
  }

  std::string bytes{kMagicAndVersion};
};

class HeaderReader {
 public:
  explicit HeaderReader(const MappedFile& file) : file_(file) {}

  template <class T>
  void take(T& number) {
    take_bytes(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
  }
  void take(std::string& text) { text = take_bytes(next<uint64_t>()); }
  template <class T>
  void take(std::vector<T>& list) {
    for (auto left = next<uint64_t>(); left > 0; --left) take(list.emplace_back());
  }
  template <class T>
  T next() {
    T value{};
    take(value);
    return value;
  }

  Value next_value() {
    auto type = next<uint32_t>();
    const bool is_array = type == kArrayType;
    if (is_array) take(type);
    const std::array<Value, 7> empty{0U,
                                     0.0F,
                                     false,
                                     std::string(),
                                     std::vector<int32_t>(),
                                     std::vector<float>(),
                                     std::vector<std::string>()};
    for (Value value : empty) {
      if (kValueTypes.at(value.index()) != type || (value.index() >= kFirstArray) != is_array)
        continue;
      std::visit([this](auto& held) { this->take(held); }, value);
      return value;
    }
    fail("{} has a value of the type {}", file_.name(), type);
  }

  std::string_view take_bytes(uint64_t count) {
    if (count > file_.text().size() - offset) fail("{} ends within its header", file_.name());
    return file_.text().substr(std::exchange(offset, offset + count), count);
  }

  std::size_t offset = 0;

 private:
  const MappedFile& file_;
};

std::string padding_after(int64_t bytes) {
  std::string zeros(round_up(bytes, kDataAlignment) - bytes, '\0');
  return zeros;
}

}  // namespace

void write_file(const Metadata& metadata, const std::vector<TensorToWrite>& tensors,
                FileWriter& file) {
  HeaderWriter header;
  header.put(uint64_t{tensors.size()});
  header.put(uint64_t{metadata.size()});
  for (const auto& [key, value] : metadata) {
    header.put(key);
    if (value.index() >= kFirstArray) header.put(kArrayType);
    header.put(kValueTypes.at(value.index()));
    std::visit([&](const auto& held) { header.put(held); }, value);
  }
  int64_t offset = 0;
  for (const TensorToWrite& tensor : tensors) {
    header.put(tensor.name);
    header.put(static_cast<uint32_t>(tensor.shape.rank()));
    for (const int64_t extent : extents_of(tensor.shape)) header.put(extent);
    header.put(kTensorTypes.at(static_cast<std::size_t>(tensor.dtype)));
    header.put(offset);
    offset += round_up(stored_bytes(tensor.shape.size(), tensor.dtype), kDataAlignment);
  }
  file.write(header.bytes + padding_after(std::ssize(header.bytes)));
  for (const TensorToWrite& tensor : tensors) {
    constexpr int64_t kPiece = 1 << 22;  // Values at a time, so that no large copy is made.
    const Tensor values = tensor.read().flat();
    for (int64_t first = 0; first < values.size(); first += kPiece) {
      const Tensor piece = values.slice(first, std::min(kPiece, values.size() - first));
      file.write(encode(with_dtype(piece, DType::kF32), tensor.dtype, tensor.name));
    }
    file.write(padding_after(stored_bytes(values.size(), tensor.dtype)));
  }
}

Reader::Reader(const Path& path) : file_(path) {
  HeaderReader header(file_);
  if (header.take_bytes(kMagicAndVersion.size()) != kMagicAndVersion)
    fail("{} is not a GGUF file of version 3", file_.name());
  auto tensors = header.next<uint64_t>();
  for (auto left = header.next<uint64_t>(); left > 0; --left) {
    const auto key = header.next<std::string>();
    metadata_[key] = header.next_value();
  }
  for (; tensors > 0; --tensors) {
    Entry& entry = tensors_[header.next<std::string>()];
    for (auto left = header.next<uint32_t>(); left > 0; --left)
      header.take(entry.extents.emplace_back());
    const auto* type = std::ranges::find(kTensorTypes, header.next<uint32_t>());
    if (type == kTensorTypes.end()) fail("{} has a tensor of an unknown type", file_.name());
    entry.dtype = static_cast<Dtype>(type - kTensorTypes.begin());
    header.take(entry.offset);
  }
  data_start_ = round_up(static_cast<int64_t>(header.offset), kDataAlignment);
}

Tensor Reader::read(const std::string& tensor, const Shape& shape) const {
  const auto found = tensors_.find(tensor);
  if (found == tensors_.end() || found->second.extents != extents_of(shape))
    fail("{} has no tensor {} of the shape {}", file_.name(), tensor, to_string(shape));
  const Entry& entry = found->second;
  const Tensor bytes =
      file_.view(data_start_ + entry.offset, {stored_bytes(shape.size(), entry.dtype)}, DType::kU8);
  Tensor values = decode(static_cast<const char*>(bytes.data()), shape, entry.dtype);
  file_.release_pages();
  return values;
}

void reject_as_input(const std::string& name) {
  reject(
      "{} is in GGUF, which kiln writes but does not read; give the Hugging Face folder, hub id "
      "or run that it was made from",
      name);
}

bool is_gguf(const MappedFile& file) { return file.text().starts_with("GGUF"); }

}  // namespace kiln::gguf
