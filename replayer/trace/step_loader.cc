#include "replayer/trace/step_loader.h"

#include <algorithm>

#include "core/errors.h"
#include "schema/limits.h"
#include "schema/payloads.h"

namespace steptape {
namespace {

constexpr size_t kMostPrograms = 64;
constexpr size_t kMostProgramIds = 1 << 16;
constexpr size_t kMostLayouts = 8;
constexpr size_t kMostRecentSteps = 3;

void NoteIncomplete(Step& step, const std::string& why) {
  if (step.incomplete.empty()) step.incomplete = why;
}

// `damage` is what reading them gave. A commit names none if the recorder dropped them.
void NoteLostSummaries(const Commit& commit, const Error& damage, Step& step) {
  step.tensors.rows.resize(step.layout->stored_rows());
  step.values.clear();
  if (commit.summaries != 0) {
    step.incomplete = step.summary_damage = damage.message;
    return;
  }
  const auto loss = std::ranges::find_if(
      step.events, [](const Event& event) { return event.kind == EventKind::kLoss && event.name == kLostSummaries; });
  step.incomplete =
      loss != step.events.end() ? "its summaries were dropped: " + loss->detail : "its summaries were dropped";
}

bool ValuesFit(const Step& step) {
  return std::ranges::all_of(step.values, [&](const KeptValue& value) {
    if (value.row >= step.layout->stored_rows()) return false;
    const TensorRow& row = step.tensors.rows[value.row];
    return row.skipped() ||
           value.blocks.size() == DivideRoundingUp(BytesForNumbers(row.dtype, row.summary.count), kValueBlockBytes);
  });
}

void NoteRemovedValues(Step& step) {
  const FileName name = {step.segment, FileKind::kValues};
  if (std::ranges::all_of(step.values, [](const KeptValue& value) { return value.blocks.empty(); })) return;
  const auto file = step.files->Open(name);
  if (file.ok() || file.error().code != ErrorCode::kNotRecorded) return;
  step.why_removed =
      step.files->WasEvicted(name) ? "its values were removed to stay within the budget" : file.error().message;
  for (const KeptValue& value : std::exchange(step.values, {})) step.removed_rows.push_back(value.row);
}

// What `later` began with is what `step` ended with, unless something changed it in between.
void BorrowHeldValues(const Step& later, Step& step) {
  std::vector<KeptValue> borrowed;
  for (const Entry& entry : step.layout->held()) {
    const Entry* snapshot = later.layout->LastOwned(entry.node->name, TensorRole::kSnapshot);
    if (entry.node->kind == Kind::kBefore || snapshot == nullptr || snapshot->node->kind != Kind::kBefore) continue;
    const Tensor ours(step, entry, 0), theirs(later, *snapshot, 0);
    if (!ours.is_kept() && theirs.kept_value() != nullptr && ours.Equals(theirs)) {
      borrowed.push_back(
          {entry.first_row, theirs.kept_value()->segment, theirs.kept_value()->blocks, /*borrowed=*/true});
    }
  }
  step.values.insert(step.values.end(), borrowed.begin(), borrowed.end());
  std::ranges::sort(step.values, {}, &KeptValue::row);
}

}  // namespace

Result<std::vector<Event>> StepLoader::ReadEvents(const FrameLocation& frame) {
  STEPTAPE_ASSIGN(const auto file, files_->Open({frame.segment, FileKind::kSteps}));
  return file->Read(frame.offset, FrameKind::kEvents, DecodeEvents);
}

Result<std::shared_ptr<const Program>> StepLoader::ProgramAt(const FrameReader& file, const SegmentId& segment,
                                                             uint64_t offset) {
  if (const auto id = program_ids_.find({segment, offset}); id != program_ids_.end()) {
    if (const auto found = programs_.find(id->second); found != programs_.end()) return found->second;
  }
  if (program_ids_.size() >= kMostProgramIds) program_ids_.clear();
  if (programs_.size() >= kMostPrograms)
    std::erase_if(programs_, [](const auto& entry) { return entry.second.use_count() == 1; });
  STEPTAPE_ASSIGN(const Bytes bytes, file.Read(offset, FrameKind::kProgram));
  const ContentId id = program_ids_[{segment, offset}] = ContentIdOf(bytes);
  if (const auto found = programs_.find(id); found != programs_.end()) return found->second;
  Result<Program> program = DecodeProgram(bytes);
  if (!program.ok()) return file.At(offset, program.error());
  return programs_[id] = std::make_shared<const Program>(*std::move(program));
}

Result<std::shared_ptr<const Placement>> StepLoader::PlacementOf(const std::string& text) {
  if (const auto known = placements_.find(text); known != placements_.end()) return known->second;
  STEPTAPE_ASSIGN(Placement parsed, Placement::Parse(text));
  if (placements_.size() >= kMaxPlacements) placements_.clear();
  return placements_[text] = std::make_shared<const Placement>(std::move(parsed));
}

// After a failure the step is as it was.
Status StepLoader::ReadSummaries(const FrameReader& file, uint64_t offset, Step& step) {
  STEPTAPE_ASSIGN(TensorTable table, file.Read(offset, FrameKind::kSummaries, DecodeTensorTable));
  if (table.rows.size() != step.layout->stored_rows())
    return file.At(offset, {ErrorCode::kDamaged, "its summaries do not fit its programs"});
  std::vector<std::shared_ptr<const Placement>> placements;
  for (const std::string& text : table.placements) {
    const Result<std::shared_ptr<const Placement>> placement = PlacementOf(text);
    // Without it, a part would pass for a whole tensor.
    if (!placement.ok()) return file.At(offset, {ErrorCode::kDamaged, "it has a placement that is malformed"});
    placements.push_back(*placement);
  }
  step.tensors = std::move(table);
  step.placements = std::move(placements);
  return {};
}

Result<std::shared_ptr<const Layout>> StepLoader::LayoutOf(const FrameReader& file, const Step& step, Commit& commit) {
  std::vector<std::shared_ptr<const Program>> programs;
  for (const uint64_t offset : commit.programs) {
    STEPTAPE_ASSIGN(programs.emplace_back(), ProgramAt(file, step.segment, offset));
  }
  std::vector<std::string> scalars = ScalarNames(step.events);
  for (const std::shared_ptr<const Layout>& layout : layouts_) {
    if (layout->IsMadeOf(programs, commit.order, scalars)) return layout;
  }
  STEPTAPE_ASSIGN(auto layout, Layout::Make(std::move(programs), std::move(commit.order), std::move(scalars)));
  if (layouts_.size() >= kMostLayouts) layouts_.pop_back();
  return layouts_.emplace_front(std::move(layout));
}

Result<std::shared_ptr<Step>> StepLoader::Build(const FrameLocation& at, std::span<const FrameLocation> event_frames) {
  STEPTAPE_ASSIGN(const auto file, files_->Open({at.segment, FileKind::kSteps}));
  STEPTAPE_ASSIGN(Commit commit, file->Read(at.offset, at.frame_kind(), DecodeCommit));
  auto step = std::make_shared<Step>();
  step->number = at.step;
  step->segment = at.segment;
  step->facts = std::move(commit.facts);
  for (StoredValue& value : commit.values) step->values.push_back({value.row, at.segment, std::move(value.blocks)});
  step->files = files_;
  if (at.is_draft) step->events = std::move(commit.draft_events);

  if (commit.events != 0 && std::ranges::count(event_frames, FrameLocation{at.step, at.segment, commit.events}) == 0) {
    NoteIncomplete(*step, file->At(commit.events, {ErrorCode::kDamaged, "it is damaged"}).message);
  }
  for (const FrameLocation& frame : event_frames) {
    const Result<std::vector<Event>> events = ReadEvents(frame);
    if (events.ok()) {
      step->events.insert(step->events.end(), events->begin(), events->end());
    } else {
      NoteIncomplete(*step, events.error().message);
    }
  }
  for (const Event& event : step->events) {
    if (event.kind == EventKind::kLoss && event.name == kLostRecords) NoteIncomplete(*step, event.detail);
  }
  STEPTAPE_ASSIGN(step->layout, LayoutOf(*file, *step, commit));
  if (const Status read = ReadSummaries(*file, commit.summaries, *step); !read.ok()) {
    if (read.error().code != ErrorCode::kDamaged) return read.error();
    NoteLostSummaries(commit, read.error(), *step);
  }
  AppendScalarRows(step->events, step->tensors.rows);
  if (!ValuesFit(*step)) return file->At(at.offset, {ErrorCode::kDamaged, "its values do not fit its summaries"});
  NoteRemovedValues(*step);
  Overflows overflows = ResolveOverflows(*step->layout, step->events);
  step->overflowed = std::move(overflows.positions);
  step->unmatched_overflows = std::move(overflows.unmatched);
  return step;
}

Result<std::shared_ptr<const Step>> StepLoader::Read(const FrameLocation& at,
                                                     std::span<const FrameLocation> event_frames) {
  STEPTAPE_ASSIGN(std::shared_ptr<const Step> step, Build(at, event_frames));
  return step;
}

Result<std::shared_ptr<const Step>> StepLoader::Load(
    const FrameLocation& at, std::span<const FrameLocation> event_frames,
    const std::function<std::shared_ptr<const Step>(int64_t)>& read_later) {
  for (const auto& [location, step] : recent_) {
    if (location == at) return step;
  }
  // First, so that the new step gets its memory while that is still in the processor's cache.
  if (recent_.size() >= kMostRecentSteps) recent_.pop_back();
  STEPTAPE_ASSIGN(std::shared_ptr<Step> step, Build(at, event_frames));
  const auto kept = std::ranges::find(step->events, EventKind::kStateKept, &Event::kind);
  if (kept != step->events.end()) {
    if (const std::shared_ptr<const Step> later = read_later(static_cast<int64_t>(kept->count)))
      BorrowHeldValues(*later, *step);
  }
  return recent_.emplace_front(at, std::move(step)).second;
}

}  // namespace steptape
