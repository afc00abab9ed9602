#pragma once

#include <memory>
#include <stop_token>

#include "replayer/debugger/connection.h"
#include "replayer/debugger/script.h"

namespace steptape {

// A server that takes its cues from the front of `script`, and exits after the last. A call that the script does not
// answer succeeds. The script must outlive it, and a later connection goes on where this one was lost.
std::unique_ptr<Connection> ConnectToScript(Script& script, std::stop_token stop);

}  // namespace steptape
