#pragma once

#include <vector>

#include "debug_grpc.pb.h"

namespace steptape {

// MindInsight gives a command to every wait that is open, and each of them adds the nodes and parameters of a
// watchpoint to the same message again. This turns such replies, in order of arrival, back into the commands.
std::vector<debugger::EventReply> CommandsAmong(std::vector<debugger::EventReply> replies);

}  // namespace steptape
