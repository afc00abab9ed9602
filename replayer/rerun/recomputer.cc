#include "replayer/rerun/recomputer.h"

#include <deque>
#include <map>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/trace/step.h"
#include "schema/recipe.h"

namespace steptape {
namespace {

constexpr uint64_t kMostCachedBytes = 256 << 20;
constexpr uint64_t kBytesPerAnswer = 512;
constexpr const char* kNotRerunnable = "its step was not recorded with rerunnable=True, or --rerunnable";

class Recomputer final : public ValueSource {
 public:
  explicit Recomputer(WorkerOptions options)
      : has_checkpoints_(!options.checkpoints.empty()), worker_(std::move(options)) {}

  Answer Fetch(const Tensor& tensor) override {
    const Step& step = tensor.step();
    const Key key = {step.segment.rank, step.segment.attempt, step.number, tensor.entry().position, tensor.slot()};
    if (const auto cached = answers_.find(key); cached != answers_.end()) return cached->second;
    Answer answer = Recompute(tensor);
    cached_bytes_ += CostOf(answer);
    for (; cached_bytes_ > kMostCachedBytes && !oldest_first_.empty(); oldest_first_.pop_front()) {
      cached_bytes_ -= CostOf(answers_.extract(oldest_first_.front()).mapped());
    }
    oldest_first_.push_back(key);
    return answers_.emplace(key, std::move(answer)).first->second;
  }

  Result<InnerOp> FindInnerOp(const Tensor& buffer) override {
    if (buffer.step().layout->Calls(kRecipeName).empty()) return Error{ErrorCode::kNotRecorded, kNotRerunnable};
    STEPTAPE_ASSIGN(const Bytes answer, worker_.FindInnerOp(buffer));
    const std::string text(answer.begin(), answer.end());
    std::vector<std::string> fields;
    for (const std::string_view field : Split(text, {"\0", 1})) fields.emplace_back(field);
    fields.resize(6);
    return InnerOp{fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]};
  }

 private:
  using Key = std::tuple<uint32_t, uint32_t, int64_t, uint32_t, uint32_t>;
  static uint64_t CostOf(const Answer& answer) { return kBytesPerAnswer + (answer.ok() ? (*answer)->size() : 0); }

  Answer Recompute(const Tensor& tensor) {
    const Step& step = tensor.step();
    if (tensor.node().kind == Kind::kSaved) return Error{ErrorCode::kNotRecorded, "no op of the step made them"};
    if (tensor.node().kind == Kind::kRerun) return Error{ErrorCode::kNotRecorded, "a rerun needs them itself"};
    if (step.layout->Calls(kRecipeName).empty() && !(has_checkpoints_ && IsHeld(tensor.node().kind))) {
      return Error{ErrorCode::kNotRecorded, kNotRerunnable};
    }
    Result<Bytes> bytes = worker_.Values(tensor);
    if (!bytes.ok()) return Error{ErrorCode::kNotRecorded, bytes.error().message};
    if (bytes->size() != tensor.byte_size() ||
        Summarize({bytes->data(), tensor.row().dtype, tensor.shape()}).fingerprint != tensor.own_fingerprint()) {
      return MakeError(ErrorCode::kNotRecorded,
                       "executing the step gave other bits. steptape rerun --step {} says where", step.number);
    }
    return {std::make_shared<const Bytes>(*std::move(bytes))};
  }

  bool has_checkpoints_;
  Worker worker_;
  std::map<Key, Answer> answers_;
  std::deque<Key> oldest_first_;
  uint64_t cached_bytes_ = 0;
};

}  // namespace

std::shared_ptr<ValueSource> MakeRecomputer(WorkerOptions options) {
  return std::make_shared<Recomputer>(std::move(options));
}

}  // namespace steptape
