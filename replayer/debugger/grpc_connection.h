#pragma once

#include <memory>
#include <optional>
#include <stop_token>

#include "replayer/debugger/connection.h"

namespace steptape {

// Gives a line if one has been typed, without waiting.
using Keyboard = std::function<std::optional<std::string>()>;

// Waits for a server until `deadline`. A request to stop ends a wait for a command as if "quit" had been typed, and
// makes all calls but the goodbye fail.
Result<std::unique_ptr<Connection>> Connect(const std::string& address, std::chrono::steady_clock::time_point deadline,
                                            Keyboard keyboard, const std::stop_token& stop);

}  // namespace steptape
