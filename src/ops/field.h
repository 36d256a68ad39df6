#pragma once

// How an op describes its members, so that the executor, the lab and the tests treat all ops alike.

#include <array>
#include <string_view>
#include <vector>

#include "core/numeric.h"
#include "kiln/tensor.h"

namespace kiln {

enum class Access : uint8_t {
  kRead,
  kWrite,
  kUpdate,  ///< All of it is read and then written.
  kPatch,   ///< Part of it is written, and the rest must stay as it is.
};

/// One member of an op: a tensor, a plain value, or a struct of further fields.
struct Field {  // NOLINT(misc-no-recursion): copying one copies its parts.
  std::string_view name;
  Tensor* tensor = nullptr;
  Access access = Access::kRead;
  bool is_optional = false;  ///< The tensor is absent in the op's plainest form.
  bool is_set = false;       ///< The value is not the one that changes nothing.
  std::vector<Field> parts{};
};

inline Field in(std::string_view name, Tensor& tensor) { return {name, &tensor}; }
inline Field out(std::string_view name, Tensor& tensor, bool also_read = false) {
  return {name, &tensor, also_read ? Access::kUpdate : Access::kWrite};
}
inline Field patched(std::string_view name, Tensor& tensor) {
  return {name, &tensor, Access::kPatch};
}
/// A tensor, or each tensor of a struct.
inline Field optional(Field field) {
  field.is_optional = true;
  for (Field& part : field.parts) part.is_optional = true;
  return field;
}
template <class Value>
Field setting(std::string_view name, const Value& value) {
  return {.name = name, .is_set = static_cast<bool>(value)};
}

namespace detail {

struct AnyMember {
  template <class T>
  operator T() const;
};

/// An aggregate has as many members as the most values that can initialise it.
template <class T, class... Members>
constexpr std::size_t member_count() {
  if constexpr (requires { T{Members{}..., AnyMember{}}; }) {
    return member_count<T, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

}  // namespace detail

/// The fields of a struct, whose `fields()` must have one for each member.
template <class Struct>
Field nested(Struct& value) {
  auto parts = value.fields();
#ifndef __CUDACC__  // Each op is compiled for the CPU too, so nvcc is spared the work.
  static_assert(std::tuple_size_v<decltype(parts)> == detail::member_count<Struct>(),
                "fields() must list every member, so that no variant can overlook one");
#endif
  return {.name = {}, .parts = {parts.begin(), parts.end()}};
}

template <class Struct>
Field nested(std::vector<Struct>& list) {
  Field field;
  for (Struct& value : list) field.parts.push_back(nested(value));
  return field;
}

}  // namespace kiln
