#include <algorithm>

#include "core/errors.h"
#include "core/strided.h"
#include "core/text.h"
#include "schema/implied.h"
#include "schema/limits.h"
#include "schema/payloads.h"
#include "schema/table_reading.h"

namespace steptape {
namespace {

using namespace tables;

// A newer writer may know more kinds and phases. They read as the first.
template <auto kLast>
decltype(kLast) KnownOrFirst(uint8_t stored) {
  return static_cast<decltype(kLast)>(stored <= static_cast<uint8_t>(kLast) ? stored : 0);
}

bool IsStep(int64_t step) { return step >= kInitialStep && step <= kMaxStep; }

// A column of counts is left out when they are all zero.
uint64_t CountAt(const flatbuffers::Vector<uint64_t>* column, size_t row) {
  return column != nullptr ? At(column, row) : 0;
}

// Row by row, and not column by column: a check of a long run spends much of its time here.
bool DecodeRows(const fb::Summaries& stored, TensorTable& table) {
  const auto *dtypes = stored.dtypes(), *ranks = stored.ranks();
  const auto *nan = stored.nan(), *positive_inf = stored.positive_inf(), *negative_inf = stored.negative_inf(),
             *zero = stored.zero(), *negative = stored.negative(), *fingerprint = stored.fingerprint();
  const auto *min = stored.min(), *max = stored.max(), *mean = stored.mean(), *abs_mean = stored.abs_mean(),
             *deviation = stored.deviation();
  const uint32_t count = SizeOf(dtypes);
  if (!AllHaveSize(count, ranks, min, max, mean, abs_mean, deviation, fingerprint)) return false;
  for (const auto* counts : {nan, positive_inf, negative_inf, zero, negative}) {
    if (counts != nullptr && counts->size() != count) return false;
  }
  const auto* placed_as = stored.placed_as();
  if (placed_as != nullptr && placed_as->size() != count) return false;
  table.dimensions = Copy(stored.dimensions());
  table.rows.reserve(count);
  uint32_t next_dimension = 0, next_placed = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const auto dtype = static_cast<DType>(At(dtypes, i));
    const uint8_t rank = At(ranks, i);
    const uint16_t placement = placed_as != nullptr ? At(placed_as, i) : 0;
    const uint32_t first_dimension = std::exchange(next_dimension, next_dimension + (placement > 0 ? 2 * rank : rank));
    if (rank > kMaxDimensions || next_dimension > table.dimensions.size()) return false;
    const std::optional<uint64_t> elements = ElementCount({table.dimensions.data() + first_dimension, rank});
    if (!elements) return false;
    // Two numbers for each element of an unknown dtype, in case it is complex.
    const uint64_t numbers =
        dtype == DType::kUnknown ? 0 : *elements * (dtype > kLastDType ? 2 : NumbersPerElement(dtype));
    TensorRow& row = table.rows.emplace_back();
    row.first_dimension = first_dimension;
    row.rank = rank;
    row.dtype = dtype;
    if (placement > 0) {
      row.placement = placement;
      if (placement > table.placements.size() || next_placed >= SizeOf(stored.own_fingerprints()) ||
          !ElementCount(table.whole_shape(row)))
        return false;
      row.own_fingerprint = At(stored.own_fingerprints(), next_placed++);
    }
    Summary& s = row.summary;
    s.count = numbers;
    s.nan = CountAt(nan, i);
    s.positive_inf = CountAt(positive_inf, i);
    s.negative_inf = CountAt(negative_inf, i);
    s.zero = CountAt(zero, i);
    s.negative = CountAt(negative, i);
    s.min = At(min, i);
    s.max = At(max, i);
    s.mean = At(mean, i);
    s.abs_mean = At(abs_mean, i);
    s.deviation = At(deviation, i);
    s.fingerprint = At(fingerprint, i);
    if (std::max({s.nan, s.positive_inf, s.negative_inf, s.zero, s.negative}) > numbers ||
        s.nan + s.inf() + s.zero + s.negative > numbers)
      return false;
    if (dtype > kLastDType) {
      row = {};
      table.skip_reasons.emplace_back(i, "its dtype needs a newer Steptape");
    }
  }
  return next_dimension == table.dimensions.size();
}

bool DecodeUnknowns(const fb::Summaries& stored, std::vector<TensorRow>& rows) {
  if (stored.unknown() == nullptr) return true;
  if (!AllHaveSize(rows.size(), stored.unknown(), stored.stated_l2())) return false;
  for (uint32_t i = 0; i < rows.size(); ++i) {
    rows[i].summary.unknown = At(stored.unknown(), i);
    rows[i].summary.stated_l2 = At(stored.stated_l2(), i);
  }
  return true;
}

bool DecodeChanges(const fb::Summaries& stored, std::vector<TensorRow>& rows) {
  const uint32_t count = SizeOf(stored.change_rows());
  if (!AllHaveSize(count, stored.change_abs_mean(), stored.change_abs_max())) return false;
  const auto* estimated = stored.change_estimated();
  if (estimated != nullptr && estimated->size() != count) return false;
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t row = At(stored.change_rows(), i);
    if (row >= rows.size()) return false;
    if (!rows[row].skipped())
      rows[row].change = Change{At(stored.change_abs_mean(), i), At(stored.change_abs_max(), i),
                                estimated != nullptr && At(estimated, i) != 0};
  }
  return true;
}

// They go after all shapes.
bool DecodeStrides(const fb::Summaries& stored, TensorTable& table) {
  const size_t first = table.dimensions.size();
  for (uint32_t i = 0; i < SizeOf(stored.strides()); ++i) table.dimensions.push_back(At(stored.strides(), i));
  size_t next = first;
  for (uint32_t i = 0; i < SizeOf(stored.strided_rows()); ++i) {
    const uint32_t index = At(stored.strided_rows(), i);
    if (index >= table.rows.size() || next + table.rows[index].rank > table.dimensions.size()) return false;
    table.rows[index].first_stride = std::exchange(next, next + table.rows[index].rank);
  }
  return true;
}

// False if the columns do not fit. `text` gives one of the program's strings.
template <typename Text>
bool DecodeMeanings(const fb::Program& stored, const Text& text, std::vector<Node>& nodes) {
  if (!AllHaveSize(nodes.size(), stored.effects(), stored.roles(), stored.trainable(), stored.training(),
                   stored.optimizers(), stored.owners(), stored.source_texts(), stored.user_sources(),
                   stored.user_texts()))
    return false;
  for (uint32_t i = 0; i < nodes.size(); ++i) {
    Node& node = nodes[i];
    node.meaning = {.role = KnownOrFirst<kLastRole>(At(stored.roles(), i)),
                    .trainable = KnownOrFirst<Flag::kYes>(At(stored.trainable(), i)),
                    .training = KnownOrFirst<Flag::kYes>(At(stored.training(), i)),
                    .optimizer = std::max(At(stored.optimizers(), i), -1),
                    .group = i < SizeOf(stored.groups()) ? At(stored.groups(), i) : 0};
    node.meaning.effects.bits = At(stored.effects(), i);
    node.owner = text(At(stored.owners(), i));
    node.lines = {text(At(stored.source_texts(), i)), text(At(stored.user_sources(), i)),
                  text(At(stored.user_texts(), i))};
    if (i < SizeOf(stored.fused())) node.lines.fused = text(At(stored.fused(), i));
  }
  return true;
}

JobTie DecodeJobTie(const fb::JobTie* stored) {
  if (stored == nullptr) return {};
  const bool resumes = stored->resumes() >= 0 && stored->resumes() <= std::numeric_limits<uint32_t>::max();
  return {stored->launch(),
          stored->shared(),
          stored->restarted(),
          resumes ? std::optional<uint32_t>(stored->resumes()) : std::nullopt,
          std::clamp<int64_t>(stored->start_step(), 0, kMaxStep),
          stored->run_id_from_scheduler()};
}

// An ending of an unknown cause reads as an exception.
std::optional<Ending> DecodeEnding(const fb::Ending* stored, TextReader& text) {
  if (stored == nullptr) return std::nullopt;
  const auto cause = static_cast<Ending::Cause>(stored->cause());
  return Ending{cause == Ending::Cause::kInterrupt || cause == Ending::Cause::kExit ? cause : Ending::Cause::kException,
                text(stored->type()),
                text(stored->message()),
                text(stored->source()),
                stored->follows_peer(),
                std::clamp(stored->step(), kInitialStep, kMaxStep),
                stored->time_ns(),
                text(stored->op()),
                text(stored->op_type()),
                text(stored->op_source()),
                KnownOrFirst<kLastPhase>(stored->phase()),
                {text(stored->source_text()), text(stored->user_source()), text(stored->user_text())}};
}

// False if there are too many.
bool DecodeEventList(const flatbuffers::Vector<flatbuffers::Offset<fb::Event>>* stored, TextReader& text,
                     std::vector<Event>& events) {
  if (SizeOf(stored) > 2 * kMaxEventsPerStep) return false;
  for (uint32_t i = 0; i < SizeOf(stored); ++i) {
    const fb::Event& event = *stored->Get(i);
    if (event.kind() > fb::EventKind_MAX) continue;
    events.push_back({static_cast<EventKind>(event.kind()), text(event.name()), event.value(), event.stream(),
                      event.task(), event.count(), text(event.detail())});
  }
  return true;
}

// False if a step's number is out of range.
bool DecodePins(const flatbuffers::Vector<flatbuffers::Offset<fb::Pin>>* stored, TextReader& text,
                std::vector<Pin>& pins) {
  for (uint32_t i = 0; i < SizeOf(stored); ++i) {
    const fb::Pin& pin = *stored->Get(i);
    if (!IsStep(pin.step())) return false;
    pins.push_back({pin.attempt(), pin.step(), text(pin.reason()), text(pin.tensor()), pin.first_segment(),
                    pin.segment(), pin.last_segment(), text(pin.op_type()), text(pin.source()),
                    KnownOrFirst<kLastPhase>(pin.phase()), pin.harmful()});
  }
  return true;
}

}  // namespace

Result<SegmentInfo> DecodeSegmentInfo(ByteSpan bytes) {
  const auto* stored = VerifiedRoot<fb::SegmentInfo>(bytes);
  if (stored == nullptr) return Malformed("description");
  TextReader text;
  SegmentInfo info = {.id = {stored->rank(), stored->attempt(), stored->segment()},
                      .run_id = text(stored->run_id()),
                      .world_size = stored->world_size(),
                      .started_ns = stored->started_ns(),
                      .writer = text(stored->writer()),
                      .environment = text(stored->environment()),
                      .options = text(stored->options()),
                      .every = stored->every(),
                      .job = DecodeJobTie(stored->job())};
  if (!text.ok()) return Malformed("description");
  return info;
}

Result<Program> DecodeProgram(ByteSpan bytes) {
  const auto* stored = VerifiedRoot<fb::Program>(bytes);
  if (stored == nullptr) return Malformed("program");
  const uint32_t count = SizeOf(stored->names());
  bool ok = count <= kMaxTensorsPerStep &&
            AllHaveSize(count, stored->types(), stored->scopes(), stored->sources(), stored->devices(), stored->kinds(),
                        stored->phases(), stored->streams(), stored->tasks(), stored->output_counts(),
                        stored->input_counts(), stored->forwards());
  TextReader reader;
  const auto text = [&](uint32_t index) {
    ok = ok && index < SizeOf(stored->strings());
    return ok ? reader(stored->strings()->Get(index)) : "";
  };
  const auto edge = [&](const fb::Edge& from) { return Edge{text(from.tensor()), from.call()}; };

  Program program = {.graph = text(stored->graph()), .nodes = {}};
  uint64_t next_input = 0, outputs = 0;
  for (uint32_t i = 0; ok && i < count; ++i) {
    Node node = {.name = text(At(stored->names(), i)),
                 .type = text(At(stored->types(), i)),
                 .scope = text(At(stored->scopes(), i)),
                 .source = text(At(stored->sources(), i)),
                 .device = text(At(stored->devices(), i)),
                 .kind = KnownOrFirst<kLastKind>(At(stored->kinds(), i)),
                 .phase = KnownOrFirst<kLastPhase>(At(stored->phases(), i)),
                 .stream = At(stored->streams(), i),
                 .task = At(stored->tasks(), i),
                 .outputs = At(stored->output_counts(), i),
                 .inputs = {},
                 .forward = edge(At(stored->forwards(), i))};
    const uint64_t inputs_end = next_input + At(stored->input_counts(), i);
    outputs += node.outputs;
    ok = ok && inputs_end <= SizeOf(stored->inputs()) && outputs <= kMaxTensorsPerStep &&
         (!IsHeld(node.kind) || node.outputs == 1);
    while (ok && next_input < inputs_end) node.inputs.push_back(edge(At(stored->inputs(), next_input++)));
    program.nodes.push_back(std::move(node));
  }
  if (stored->effects() == nullptr) {
    MigrateProgram(program);
  } else if (ok && !DecodeMeanings(*stored, text, program.nodes)) {
    ok = false;
  }
  if (!ok || !reader.ok()) return Malformed("program");
  return program;
}

Result<TensorTable> DecodeTensorTable(ByteSpan bytes) {
  const auto* stored = VerifiedRoot<fb::Summaries>(bytes);
  if (stored == nullptr || SizeOf(stored->dtypes()) > kMaxTensorsPerStep) return Malformed("table of summaries");
  TensorTable table;
  TextReader text;
  for (uint32_t i = 0; i < SizeOf(stored->skips()); ++i) {
    table.skip_reasons.emplace_back(stored->skips()->Get(i)->row(), text(stored->skips()->Get(i)->reason()));
  }
  if (SizeOf(stored->placements()) > kMaxPlacements) return Malformed("table of summaries");
  for (uint32_t i = 0; i < SizeOf(stored->placements()); ++i)
    table.placements.push_back(text(stored->placements()->Get(i)));
  for (uint32_t i = 0; i < SizeOf(stored->collectives()); ++i) {
    const fb::Collective& op = *stored->collectives()->Get(i);
    if (op.sequence() < 0 || op.sequence() > kMaxStep || (i > 0 && op.position() <= table.collectives.back().position))
      return Malformed("table of summaries");
    table.collectives.push_back({op.position(), text(op.group()), text(op.ranks()), op.sequence(), op.completed()});
  }
  if (!text.ok() || !DecodeRows(*stored, table) || !DecodeUnknowns(*stored, table.rows) ||
      !DecodeChanges(*stored, table.rows) || !DecodeStrides(*stored, table))
    return Malformed("table of summaries");
  table.arguments = RawTexts(stored->arguments());
  std::ranges::sort(table.skip_reasons);
  return table;
}

Result<Commit> DecodeCommit(ByteSpan bytes) {
  const auto* stored = VerifiedRoot<fb::Commit>(bytes);
  if (stored == nullptr || SizeOf(stored->value_rows()) != SizeOf(stored->block_counts())) return Malformed("commit");
  TextReader text;
  Commit commit = {
      .facts = {stored->previous(), stored->begin_ns(), stored->end_ns(), stored->interrupted(), text(stored->tags())},
      .programs = Copy(stored->programs()),
      .order = Copy(stored->order()),
      .summaries = stored->summaries(),
      .events = stored->events(),
      .values = {}};
  uint64_t next_block = 0;
  for (uint32_t i = 0; i < SizeOf(stored->value_rows()); ++i) {
    StoredValue value = {.row = At(stored->value_rows(), i), .blocks = {}};
    const uint64_t blocks_end = next_block + At(stored->block_counts(), i);
    if (blocks_end > SizeOf(stored->blocks()) || (i > 0 && value.row <= commit.values.back().row))
      return Malformed("commit");
    while (next_block < blocks_end) {
      const fb::Block block = At(stored->blocks(), next_block++);
      value.blocks.push_back({block.offset(), {block.id_low(), block.id_high()}});
    }
    commit.values.push_back(std::move(value));
  }
  if (!DecodeEventList(stored->draft_events(), text, commit.draft_events) || !text.ok() ||
      commit.programs.size() > kMaxTensorsPerStep)
    return Malformed("commit");
  return commit;
}

Result<std::vector<Event>> DecodeEvents(ByteSpan bytes) {
  const auto* stored = VerifiedRoot<fb::Events>(bytes);
  TextReader text;
  std::vector<Event> events;
  if (stored == nullptr || !DecodeEventList(stored->events(), text, events) || !text.ok())
    return Malformed("list of events");
  return events;
}

Result<RollUp> DecodeRollUp(ByteSpan bytes) {
  const auto* stored = VerifiedRoot<fb::RollUp>(bytes);
  if (stored == nullptr) return Malformed("roll-up");
  const uint32_t count = SizeOf(stored->names());
  if (!AllHaveSize(count, stored->slots(), stored->kinds(), stored->samples(), stored->skipped(), stored->nan(),
                   stored->inf(), stored->first_non_finite_step(), stored->min(), stored->min_step(), stored->max(),
                   stored->max_step(), stored->lowest_abs_mean(), stored->lowest_abs_mean_step(),
                   stored->highest_abs_mean(), stored->highest_abs_mean_step())) {
    return Malformed("roll-up");
  }
  TextReader text;
  RollUp rollup = {Copy(stored->steps()), stored->event_frames(), stored->overflows(), stored->losses(), {},
                   stored->late_frames(), stored->first_repeat()};
  for (uint32_t i = 0; i < count; ++i) {
    rollup.rows.push_back(
        {.name = text(stored->names()->Get(i)),
         .slot = At(stored->slots(), i),
         .kind = KnownOrFirst<kLastKind>(At(stored->kinds(), i)),
         .samples = At(stored->samples(), i),
         .skipped = At(stored->skipped(), i),
         .nan = At(stored->nan(), i),
         .inf = At(stored->inf(), i),
         .first_non_finite_step = At(stored->first_non_finite_step(), i),
         .min = {At(stored->min(), i), At(stored->min_step(), i)},
         .max = {At(stored->max(), i), At(stored->max_step(), i)},
         .lowest_abs_mean = {At(stored->lowest_abs_mean(), i), At(stored->lowest_abs_mean_step(), i)},
         .highest_abs_mean = {At(stored->highest_abs_mean(), i), At(stored->highest_abs_mean_step(), i)}});
  }
  if (!text.ok() || rollup.steps.empty() || !std::ranges::all_of(rollup.steps, IsStep)) return Malformed("roll-up");
  return rollup;
}

Result<SegmentIndex> DecodeIndex(ByteSpan bytes) {
  const auto* stored = VerifiedRoot<fb::Index>(bytes);
  if (stored == nullptr) return Malformed("index");
  bool ok = true;
  const auto frames = [&](const flatbuffers::Vector<const fb::FrameRef*>* refs) {
    std::vector<FrameRef> out(SizeOf(refs));
    for (size_t i = 0; i < out.size(); ++i) {
      out[i] = {At(refs, i).step(), At(refs, i).offset()};
      ok = ok && IsStep(out[i].step);
    }
    return out;
  };
  SegmentIndex index = {frames(stored->commits()), frames(stored->programs()), frames(stored->events()),
                        frames(stored->drafts())};
  if (!ok) return Malformed("index");
  return index;
}

Result<Ledger> DecodeLedger(ByteSpan bytes) {
  const auto* stored = VerifiedRoot<fb::Ledger>(bytes);
  if (stored == nullptr) return Malformed("ledger");
  Ledger ledger;
  uint64_t entries = uint64_t{SizeOf(stored->attempts())} + SizeOf(stored->pins()) + SizeOf(stored->findings());
  TextReader text;
  bool ok = entries <= kMaxLedgerEntries;
  const auto runs_of = [&](const auto* from) {
    FileRuns files;
    for (uint32_t i = 0; i < SizeOf(from); ++i) {
      const FileRun run = {static_cast<FileKind>(At(from, i).kind()), At(from, i).first(), At(from, i).last()};
      ok = ok && run.first <= run.last &&
           (i == 0 || std::pair(files.runs.back().kind, files.runs.back().last) < std::pair(run.kind, run.first));
      files.runs.push_back(run);
    }
    return files;
  };
  for (uint32_t i = 0; ok && i < SizeOf(stored->attempts()); ++i) {
    const fb::AttemptEntry& from = *stored->attempts()->Get(i);
    entries += uint64_t{SizeOf(from.evicted())} + SizeOf(from.cut_short()) + SizeOf(from.lost()) +
               SizeOf(from.rollups()) + SizeOf(from.name_hashes());
    ok = entries <= kMaxLedgerEntries && IsStep(from.first_step()) && IsStep(from.last_step()) &&
         (i == 0 || ledger.attempts.back().attempt < from.attempt());
    if (!ok) break;
    ledger.attempts.push_back({from.attempt(), from.first_step(), from.last_step(), from.closed(), from.last_segment(),
                               runs_of(from.evicted()), Copy(from.cut_short()), runs_of(from.lost()),
                               DecodeJobTie(from.job()), Copy(from.name_hashes()), DecodeEnding(from.ending(), text),
                               runs_of(from.rollups()), from.unjudged_steps()});
  }
  if (!ok || !DecodePins(stored->pins(), text, ledger.pins) || !DecodePins(stored->findings(), text, ledger.findings) ||
      !text.ok()) {
    return Malformed("ledger");
  }
  return ledger;
}

}  // namespace steptape
