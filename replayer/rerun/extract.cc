#include "replayer/rerun/extract.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/integrity/copying.h"
#include "replayer/rerun/plan.h"
#include "schema/fused_ops.h"
#include "schema/packed_trace.h"
#include "schema/segment_writer.h"

namespace steptape {
namespace {

// The state that the file's first step begins with.
struct Beginning {
  struct Held {
    OwnedTensor described;
    std::optional<OwnedTensor> values = {};
    const Node* node = &described.tensor.node();  // For a later write, its parameter's.
  };
  std::vector<Held> held;
  bool complete = true;  // It has the values that the step's recipe needs.
};

Result<Beginning> BeginningOf(Trace& trace, int64_t number) {
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
  Beginning beginning;
  if (const std::shared_ptr<const Step> previous = trace.LoadPrevious(*step)) {
    for (const Entry& entry : previous->layout->held()) {
      const OwnedTensor held = {previous, Tensor(*previous, previous->layout->EndOf(entry), 0)};
      if (entry.node->kind == Kind::kBefore || held.tensor.summary() == nullptr) continue;
      beginning.held.push_back({held, held.tensor.is_kept() ? std::optional(held) : std::nullopt, entry.node});
    }
  }
  const Result<Recipe> recipe = LoadRecipe(*step);
  const Result<std::vector<StartingTensor>> needed =
      recipe.ok() ? StartingState(trace, *step, *recipe) : recipe.error();
  if (!needed.ok()) return beginning;
  STEPTAPE_ASSIGN(const RerunPlan plan, PlanRerun(trace, number));
  std::map<StateKey, size_t> places;
  for (size_t i = 0; i < beginning.held.size(); ++i) places.emplace(KeyOf(beginning.held[i].described.tensor), i);
  for (const auto& [name, key] : *needed) {
    const auto kept = plan.kept.find(key);
    if (kept != plan.kept.end() && kept->second.step->number == number &&
        kept->second.tensor.node().Is(TensorRole::kSnapshot)) {
      continue;
    }
    if (kept != plan.kept.end() && places.try_emplace(key, beginning.held.size()).second) {
      beginning.held.push_back({kept->second});
    }
    Beginning::Held* held = places.contains(key) ? &beginning.held[places.at(key)] : nullptr;
    if (held != nullptr && !held->values) held->values = kept != plan.kept.end() ? kept->second : held->described;
    if (held != nullptr &&
        !(held->values->tensor.is_kept() || (beginning.complete && held->values->tensor.has_values()))) {
      held->values.reset();
    }
    beginning.complete &= held != nullptr && held->values.has_value();
  }
  return beginning;
}

// Counts what goes into the file.
class Disclosure {
 public:
  void AddValues(const Tensor& tensor) {
    const Node& node = tensor.node();
    if (node.name == kRecipeName || !seen_.insert(KeyOf(tensor)).second) return;
    const bool is_state = IsHeld(node.kind) && (node.kind != Kind::kRerun || node.Is(TensorRole::kSnapshot));
    const bool is_input = node.kind == Kind::kInput || node.kind == Kind::kRerun;
    Amount& amount = is_state ? state_ : is_input ? inputs_ : others_;
    ++amount.tensors;
    amount.bytes += tensor.byte_size();
  }
  void AddProgram(const Program& program) {
    for (const Node& node : program.nodes) {
      for (const std::string* source : {&node.source, &node.lines.user_source}) {
        if (!source->empty()) files_.insert(source->substr(0, source->rfind(':')));
      }
      for (const FusedOp& op : FusedOps(node.lines.fused)) {
        if (!op.source.empty()) files_.emplace(op.source.substr(0, op.source.rfind(':')));
      }
      has_code_ |= !node.lines.text.empty() || !node.lines.user_text.empty();
    }
  }

  std::vector<std::string> Phrases() const {
    std::vector<std::string> phrases;
    for (const auto& [amount, what] :
         {std::pair(state_, "weights, buffers and optimizer state"),
          std::pair(inputs_, "the batch, and all else that an op read and none wrote, even uninitialised memory"),
          std::pair(others_, "the values of other tensors that were kept")}) {
      if (amount.tensors == 0) continue;
      phrases.push_back(
          fmt::format("{}: {}, {}", what, Counted(amount.tensors, "tensor"), FormatByteSize(amount.bytes)));
    }
    phrases.emplace_back("the model's structure, each op's arguments, each tensor's statistics, and what was logged");
    if (!files_.empty()) {
      phrases.push_back(fmt::format("the source lines' paths and numbers, {}: {}{}",
                                    has_code_ ? "and the code on them" : "but no code", *files_.begin(),
                                    files_.size() > 1 ? " and " + Counted(files_.size() - 1, "other file") : ""));
    }
    phrases.emplace_back("versions, the kind of machine, the run's id and the recorder's options");
    return phrases;
  }

 private:
  struct Amount {
    uint64_t tensors = 0;
    uint64_t bytes = 0;
  };
  Amount state_, inputs_, others_;
  std::set<StateKey> seen_;
  std::set<std::string> files_;
  bool has_code_ = false;
};

class Extractor {
 public:
  Extractor(SegmentWriter& writer, bool with_source) : writer_(writer), with_source_(with_source) {}
  const Disclosure& disclosure() const { return disclosure_; }

  Status WriteBeginning(const Beginning& beginning) {
    if (beginning.held.empty()) return {};
    Program program;
    TensorTable table;
    Commit commit;
    for (const auto& [described, values, node] : beginning.held) {
      const Tensor& tensor = described.tensor;
      if (values) STEPTAPE_TRY(AddValues(values->tensor, kInitialStep, table.rows.size(), commit));
      program.nodes.push_back(*node);
      TensorRow& row = table.rows.emplace_back(tensor.row());
      row.first_dimension = table.dimensions.size();
      row.change.reset();
      row.first_stride = 0;
      table.dimensions.insert(table.dimensions.end(), tensor.shape().begin(), tensor.shape().end());
      if (row.placement > 0)
        table.Place(row, tensor.step().tensors.placements[row.placement - 1], tensor.whole_shape());
    }
    STEPTAPE_ASSIGN(commit.programs.emplace_back(),
                    writer_.AddProgram(kInitialStep, {}, [&] { return Disclose(program); }));
    STEPTAPE_ASSIGN(commit.summaries, writer_.AddSummaries(kInitialStep, table));
    return writer_.WriteCommit(kInitialStep, commit);
  }

  Status WriteStep(const Step& step, bool first) {
    const Layout& layout = *step.layout;
    Commit commit = {step.facts, {}, layout.order(), 0, 0, {}};
    if (first) commit.facts.previous = kInitialStep;
    for (const Entry& entry : layout.all()) {
      for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
        const Tensor tensor(step, entry, slot);
        const KeptValue* kept = tensor.is_kept() ? tensor.kept_value() : nullptr;
        if (kept != nullptr && !kept->borrowed) STEPTAPE_TRY(AddValues(tensor, step.number, kept->row, commit));
      }
    }
    std::ranges::sort(commit.values, {}, &StoredValue::row);
    for (const std::shared_ptr<const Program>& program : layout.programs()) {
      const auto known = programs_.try_emplace(program, programs_.size() + 1).first;
      STEPTAPE_ASSIGN(commit.programs.emplace_back(),
                      writer_.AddProgram(step.number, {known->second, 0}, [&] { return Disclose(*program); }));
    }
    TensorTable table = step.tensors;
    table.rows.resize(layout.stored_rows());
    STEPTAPE_ASSIGN(commit.summaries, writer_.AddSummaries(step.number, table));
    std::vector<Event> events = step.events;
    std::erase_if(events, [](const Event& event) { return event.kind == EventKind::kStateKept; });
    if (!step.incomplete.empty()) events.push_back(LossEvent(kLostRecords, 1, step.incomplete));
    if (!events.empty()) {
      STEPTAPE_ASSIGN(commit.events, writer_.AddEvents(step.number, events));
    }
    return writer_.WriteCommit(step.number, commit);
  }

 private:
  Status AddValues(const Tensor& tensor, int64_t step, uint32_t row, Commit& commit) {
    STEPTAPE_ASSIGN(std::vector<BlockRef> blocks, CopyValues(tensor, step, writer_.values()));
    commit.values.push_back({row, std::move(blocks)});
    disclosure_.AddValues(tensor);
    return {};
  }

  Program Disclose(Program program) {
    for (Node& node : with_source_ ? std::span<Node>() : std::span(program.nodes))
      node.lines = {.user_source = node.lines.user_source, .fused = WithoutCode(node.lines.fused)};
    disclosure_.AddProgram(program);
    return program;
  }

  SegmentWriter& writer_;
  const bool with_source_;
  std::map<std::shared_ptr<const Program>, uint64_t> programs_;
  Disclosure disclosure_;
};

Status WriteFiles(Trace& trace, const Beginning& beginning, bool with_source, CopyDirectory& directory,
                  Extraction& extraction) {
  const std::vector<int64_t>& steps = extraction.steps;
  const uint32_t attempt = trace.AttemptOf(steps.back());
  SegmentInfo info = trace.FindAttempt(attempt)->info.value_or(SegmentInfo());
  info.id = {trace.rank(), attempt, 0};
  std::erase_if(info.environment, [](const auto& fact) { return fact.first == "host"; });
  STEPTAPE_ASSIGN(const auto writer, SegmentWriter::Create(directory, info, kMemoryForBasesOfCopy));
  Extractor extractor(*writer, with_source);
  STEPTAPE_TRY(extractor.WriteBeginning(beginning));
  for (const int64_t number : steps) {
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
    STEPTAPE_TRY(extractor.WriteStep(*step, number == steps.front()));
  }
  STEPTAPE_TRY(writer->Finish(/*last=*/true));
  extraction.discloses = extractor.disclosure().Phrases();
  const AttemptEntry entry = {attempt, steps.front(), steps.back(), /*closed=*/true};
  return directory.Write(LedgerName(trace.rank()), LedgerFile({{entry}, {}}));
}

// Empty if every step can be.
std::string WhyNotRerunnable(Trace& packed) {
  for (const int64_t number : packed.steps()) {
    const Result<std::shared_ptr<const Step>> step = packed.Load(number);
    const Result<Recipe> recipe = step.ok() ? LoadRecipe(**step) : step.error();
    if (!recipe.ok()) return recipe.error().message;
    if (number != packed.steps().front() && packed.LoadPrevious(**step) != nullptr) continue;
    const Result<RerunPlan> plan = PlanRerun(packed, number);
    if (!plan.ok() || plan->steps.empty()) return plan.ok() ? plan->obstacle : plan.error().message;
  }
  return "";
}

}  // namespace

Result<Extraction> Extract(Trace& trace, const StepSet& steps, const std::string& output, bool with_source) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (output.empty() || fs::exists(fs::symlink_status(output, ignored))) {
    return MakeError(ErrorCode::kAlreadyExists, "'{}' exists. Name a new file", output);
  }
  Extraction extraction;
  STEPTAPE_ASSIGN(extraction.steps, trace.Select(steps));
  STEPTAPE_ASSIGN(Beginning beginning, BeginningOf(trace, extraction.steps.front()));
  if (!beginning.complete) {
    STEPTAPE_ASSIGN(const RerunPlan plan, PlanRerun(trace, extraction.steps.front()));
    if (plan.steps.size() > 1) {
      extraction.steps.insert(extraction.steps.begin(), plan.steps.begin(), plan.steps.end() - 1);
      STEPTAPE_ASSIGN(beginning, BeginningOf(trace, extraction.steps.front()));
    }
  }

  FileSystem& disk = LocalFileSystem();
  const std::string scratch = fmt::format("{}.partial-{}", output, getpid()), archive_path = scratch + "/archive";
  CopyDirectory directory(disk, scratch);
  const auto write = [&]() -> Status {
    STEPTAPE_TRY(directory.Prepare());
    STEPTAPE_TRY(WriteFiles(trace, beginning, with_source, directory, extraction));
    const std::vector<std::string> names = directory.names();
    STEPTAPE_ASSIGN(const std::unique_ptr<WritableFile> archive, directory.Create("archive"));
    STEPTAPE_TRY(PackTrace(disk, scratch, names, *archive));
    STEPTAPE_TRY(archive->Close());
    STEPTAPE_ASSIGN(Trace packed, Trace::Open(archive_path));
    extraction.why_not_rerunnable = WhyNotRerunnable(packed);
    extraction.bytes = fs::file_size(archive_path, ignored);
    return disk.Rename(archive_path, output);
  };
  const Status written = write();
  directory.Discard();
  fs::remove(scratch, ignored);
  if (!written.ok()) return Within(fmt::format("cannot write '{}'", output), written.error());
  return extraction;
}

}  // namespace steptape
