#include "tape.h"

#include <algorithm>

namespace steptape::probe {
namespace {

// The memories of steps that have ended.
class Spares {
 public:
  static Spares& Get() {
    static auto* spares = new Spares;  // Threads may outlive static destructors.
    return *spares;
  }

  // Null if there is none.
  std::unique_ptr<StepMemory> Take(int64_t owner) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(memories_, owner, [](const auto& memory) { return memory->settings().owner; });
    if (found == memories_.end()) return nullptr;
    std::unique_ptr<StepMemory> memory = std::move(*found);
    memories_.erase(found);
    return memory;
  }

  void Give(std::unique_ptr<StepMemory> memory) {
    const std::lock_guard lock(mutex_);
    if (memories_.size() == kMost) memories_.erase(memories_.begin());
    memories_.push_back(std::move(memory));
  }

 private:
  static constexpr size_t kMost = 8;
  std::mutex mutex_;
  std::vector<std::unique_ptr<StepMemory>> memories_;
};

}  // namespace

Tape::Tape(const Host& host, const StepSettings& settings)
    : host_(host), settings_(settings), memory_(settings.is_capture ? nullptr : Spares::Get().Take(settings.owner)) {
  if (memory_ == nullptr) memory_ = std::make_unique<StepMemory>(host);
  memory_->BeginStep(settings);
}

const char* Tape::End() {
  Listen(false);
  {
    const Lock memory(*this);
    if (!memory) return nullptr;
    has_ended_ = true;
    memory->EndStep();
    error_ = memory->entries.error();
  }
  if (std::unique_ptr<StepMemory> memory = std::move(memory_); memory->IsReusable())
    Spares::Get().Give(std::move(memory));
  return error_.empty() ? nullptr : error_.c_str();
}

Tape::Lock::~Lock() {
  if (memory_ == nullptr) return;
  tape_.rerunnable_.store(memory_->recipe() != nullptr, std::memory_order_relaxed);
  tape_.watches_.store(memory_->watch.is_on(), std::memory_order_relaxed);
  tape_.awaits_results_.store(!memory_->exchanges.empty(), std::memory_order_relaxed);
  if (memory_->entries.deferred().empty() && memory_->exchanges.completed().empty()) return;
  const std::list<Exchange> completed = std::exchange(memory_->exchanges.completed(), {});
  const Entries::Deferred deferred = std::exchange(memory_->entries.deferred(), {});
  lock_.unlock();
  for (const auto& [tensor, receipt] : deferred) tape_.host_.defer(tape_.settings_.owner, tensor, receipt);
}

}  // namespace steptape::probe
