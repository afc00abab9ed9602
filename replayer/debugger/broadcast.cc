#include "replayer/debugger/broadcast.h"

#include <algorithm>
#include <set>
#include <string>

namespace steptape {
namespace {

using Reply = debugger::EventReply;

template <typename Message>
void RemoveRepeats(google::protobuf::RepeatedPtrField<Message>& messages) {
  std::set<std::string> seen;
  google::protobuf::RepeatedPtrField<Message> distinct;
  for (Message& message : messages) {
    if (seen.insert(message.SerializeAsString()).second) distinct.Add(std::move(message));
  }
  messages.Swap(&distinct);
}

bool AreCopies(const Reply& a, const Reply& b) {
  return !a.has_view_cmd() && a.status() == b.status() && a.cmd_case() == b.cmd_case() &&
         a.set_cmd().id() == b.set_cmd().id() && a.run_cmd().run_level() == b.run_cmd().run_level();
}

}  // namespace

std::vector<Reply> CommandsAmong(std::vector<Reply> replies) {
  std::vector<Reply> commands;
  for (Reply& reply : replies) {
    if (reply.set_cmd().has_watch_condition()) {
      RemoveRepeats(*reply.mutable_set_cmd()->mutable_watch_nodes());
      RemoveRepeats(*reply.mutable_set_cmd()->mutable_watch_condition()->mutable_params());
    }
    const auto copy = std::ranges::find_if(commands, [&](const Reply& known) { return AreCopies(known, reply); });
    (copy != commands.end() ? *copy : commands.emplace_back()) = std::move(reply);  // The last was the least disturbed.
  }
  // A wait that was a moment late gets the run that follows the edits.
  std::stable_partition(commands.begin(), commands.end(), [](const Reply& reply) { return !reply.has_run_cmd(); });
  return commands;
}

}  // namespace steptape
