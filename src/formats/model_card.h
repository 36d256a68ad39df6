#pragma once

#include "tokenizer/tokenizer.h"

namespace kiln {

enum class CardFor : uint8_t { kModel, kAdapter };

/// A README.md for the hub, about the run that wrote `folder`. There is none if no run did. A card
/// is meant to be published, so it has no path, no file's name and no text of the user's.
[[nodiscard]] NamedTexts model_card(const Path& folder, CardFor kind);

}  // namespace kiln
