#include "graph_writes.h"

namespace steptape::probe {

GraphWrites::GraphWrites(StepMemory& capture) {
  ska::flat_hash_map<Name*, size_t> places;
  for (Name* name : capture.entries.TakeCaptured()) {
    const auto [place, added] = places.emplace(name, called.size());
    if (added) called.push_back({name->text, name->scope, 0});
    ++called[place->second].calls;
  }
  capture.writers.storages().ForEach([&](const Writers::Storages::Identity& storage, const auto& writes) {
    for (Writers::Write write : writes) {
      const auto place = places.find(write.producer.name);
      if (place == places.end()) continue;
      write.producer.call -= capture.names.CallsOf(*place->first) - called[place->second].calls;
      write.producer.row = -1;
      if (write.producer.call >= 0) written.push_back({storage, write, place->second});
    }
  });
  capture.Distrust();  // The next graph's rows cannot stand for this one's.
}

void GraphWrites::AddTo(StepMemory& step) const {
  std::vector<Name*> names;
  names.reserve(called.size());
  for (const Called& each : called) names.push_back(&step.names.Get(each.name, each.scope));
  for (Name* name : names) name->shown_as = {};
  for (const Written& each : written) {
    Writers::Write write = each.write;
    write.producer.name = names[each.called];
    write.producer.call += step.names.CallsOf(*write.producer.name);
    if (!each.storage.expired()) step.writers.Note(each.storage, write);
  }
  for (size_t i = 0; i < names.size(); ++i) step.entries.CountCalls(*names[i], called[i].calls);
}

}  // namespace steptape::probe
