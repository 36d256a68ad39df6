#pragma once

#include "tokenizer/turn_format.h"

namespace kiln {

/// Encodes a chat's turns, and joins them into as few examples as keep each prompt exact. See
/// `ChatTemplate::examples`.
[[nodiscard]] std::vector<Example> examples_of(const Chat& chat, const ChatRenderer& renderer,
                                               const TurnFormat& format, ChatEncoder& encoder,
                                               TrainOn train_on);

}  // namespace kiln
