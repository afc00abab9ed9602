// Records three steps into the trace that its argument names, and prints what a replay calls back with.
#include <steptape/event_replay.h>
#include <steptape/recorder.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  {
    steptape::Result<steptape::Recorder> recorder = steptape::Recorder::Open(argv[1], {});
    if (!recorder.ok()) return 1;
    for (int i = 0; i < 3; ++i) {
      const steptape::Recorder::Step step = recorder->BeginStep();
      const float weight[] = {1, static_cast<float>(i)};
      recorder->Parameter("weight", steptape::ViewOf(weight, {2}));
      recorder->Log("loss", 1.0 / (i + 1));
    }
  }
  const auto print = [](const steptape::ReplayedSummary& summary) {
    std::cout << summary.step << ' ' << summary.value.name << '\n';
    return steptape::Status();
  };
  return steptape::ReplayEvents(argv[1], {.on_summary = print}).ok() ? 0 : 1;
}
