#pragma once

#include <vector>

namespace kiln {

/// Lets each source file add its own items to a list, so that no central file has to name them all.
/// A file defines one of these as a constant.
template <class Item>
class Registration {
 public:
  using MakeItems = std::vector<Item> (*)();

  /// Only links itself in. The items are made when they are asked for, after main() has started.
  explicit Registration(MakeItems make) noexcept : make_(make), next_(first()) { first() = this; }
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

  /// Each file's items, in their order. The order of the files is up to the linker.
  [[nodiscard]] static std::vector<std::vector<Item>> by_file() {
    std::vector<std::vector<Item>> files;
    for (const Registration* file = first(); file != nullptr; file = file->next_)
      files.push_back(file->make_());
    return files;
  }

 private:
  static const Registration*& first() noexcept {
    static const Registration* head = nullptr;
    return head;
  }

  MakeItems make_;
  const Registration* next_;
};

}  // namespace kiln
