#include <algorithm>
#include <array>
#include <unordered_map>

#include "schema/payloads.h"
#include "schema/table_writing.h"

namespace steptape {
namespace {

using namespace tables;

class StringPool {
 public:
  uint32_t Add(std::string_view text) {
    const auto [entry, added] = ids_.try_emplace(text, strings_.size());
    if (added) strings_.push_back(text);
    return entry->second;
  }
  auto Encode(Builder& builder) const {
    return Tables(builder, strings_,
                  [&](std::string_view text) { return builder.CreateString(text.data(), text.size()); });
  }

 private:
  std::unordered_map<std::string_view, uint32_t, Hasher> ids_;
  std::vector<std::string_view> strings_;
};

auto EncodeJobTie(Builder& builder, const JobTie& job) {
  return fb::CreateJobTie(builder, job.launch, job.shared, job.restarted, job.resumes ? int64_t{*job.resumes} : -1,
                          job.start_step, job.run_id_from_scheduler);
}

auto EncodeEvents(Builder& builder, const std::vector<Event>& events) {
  return Tables(builder, events, [&](const Event& event) {
    const auto name = builder.CreateString(event.name);
    const auto detail = builder.CreateSharedString(event.detail);
    return fb::CreateEvent(builder, static_cast<fb::EventKind>(event.kind), name, event.value, event.stream, event.task,
                           event.count, detail);
  });
}

}  // namespace

Bytes Encode(const SegmentInfo& info) {
  Builder builder;
  const auto run_id = builder.CreateString(info.run_id);
  const auto writer = builder.CreateString(info.writer);
  const auto environment = EncodeKeyValues(builder, info.environment);
  const auto options = EncodeKeyValues(builder, info.options);
  const auto job = EncodeJobTie(builder, info.job);
  return Finish(builder,
                fb::CreateSegmentInfo(builder, run_id, info.id.rank, info.world_size, info.id.attempt, info.id.segment,
                                      info.started_ns, writer, environment, options, info.every, job));
}

Bytes Encode(const Program& program) {
  Builder builder;
  StringPool pool;
  const std::vector<Node>& nodes = program.nodes;
  const auto text = [&](std::string Node::*field) {
    return Column<uint32_t>(builder, nodes, [&](const Node& node) { return pool.Add(node.*field); });
  };
  const uint32_t graph = pool.Add(program.graph);
  const auto names = text(&Node::name), types = text(&Node::type), scopes = text(&Node::scope);
  const auto sources = text(&Node::source), devices = text(&Node::device);
  const auto kinds = Column<uint8_t>(builder, nodes, &Node::kind);
  const auto phases = Column<uint8_t>(builder, nodes, &Node::phase);
  const auto streams = Column<int32_t>(builder, nodes, &Node::stream);
  const auto tasks = Column<int64_t>(builder, nodes, &Node::task);
  const auto output_counts = Column<uint32_t>(builder, nodes, &Node::outputs);
  const auto input_counts = Column<uint32_t>(builder, nodes, [](const Node& node) { return node.inputs.size(); });
  std::vector<fb::Edge> input_edges, forward_edges;
  for (const Node& node : nodes) {
    for (const Edge& edge : node.inputs) input_edges.emplace_back(pool.Add(edge.tensor), edge.call);
    forward_edges.emplace_back(pool.Add(node.forward.tensor), node.forward.call);
  }
  const auto inputs = builder.CreateVectorOfStructs(input_edges);
  const auto forwards = builder.CreateVectorOfStructs(forward_edges);
  const auto meant = [&]<typename T>(T /*stored*/, auto field) {
    return Column<T>(builder, nodes, [&](const Node& node) { return static_cast<T>(node.meaning.*field); });
  };
  const auto line = [&](std::string SourceLines::*field) {
    return Column<uint32_t>(builder, nodes, [&](const Node& node) { return pool.Add(node.lines.*field); });
  };
  const auto effects = Column<uint32_t>(builder, nodes, [](const Node& node) { return node.meaning.effects.bits; });
  const auto roles = meant(uint8_t(), &Meaning::role), trainable = meant(uint8_t(), &Meaning::trainable);
  const auto training = meant(uint8_t(), &Meaning::training);
  const auto optimizers = meant(int32_t(), &Meaning::optimizer), groups = meant(int32_t(), &Meaning::group);
  const auto owners = text(&Node::owner), source_texts = line(&SourceLines::text);
  const auto user_sources = line(&SourceLines::user_source), user_texts = line(&SourceLines::user_text);
  const bool has_kernels = std::ranges::any_of(nodes, [](const Node& node) { return !node.lines.fused.empty(); });
  const auto fused = has_kernels ? line(&SourceLines::fused) : decltype(user_texts)();
  return Finish(builder, fb::CreateProgram(builder, pool.Encode(builder), graph, names, types, scopes, sources, devices,
                                           kinds, phases, streams, tasks, output_counts, input_counts, inputs, forwards,
                                           effects, roles, trainable, training, optimizers, owners, source_texts,
                                           user_sources, user_texts, groups, fused));
}

Bytes Encode(const TensorTable& table) {
  const std::vector<TensorRow>& rows = table.rows;
  Builder builder(1024 + 96 * rows.size() + 8 * table.dimensions.size());
  const auto column = [&]<typename T>(T Summary::*field) {
    return Column<T>(builder, rows, [field](const TensorRow& row) { return row.summary.*field; });
  };
  const auto counts = [&](uint64_t Summary::*field) {
    const bool any = std::ranges::any_of(rows, [field](const TensorRow& row) { return row.summary.*field != 0; });
    return any ? column(field) : VectorOffset<uint64_t>();
  };
  std::vector<int64_t> shapes, all_strides;
  shapes.reserve(table.dimensions.size());
  std::vector<uint32_t> changed, placed, strided;
  for (uint32_t i = 0; i < rows.size(); ++i) {
    for (const int64_t size : table.shape(rows[i])) shapes.push_back(size);
    if (rows[i].change) changed.push_back(i);
    if (rows[i].first_stride > 0) strided.push_back(i);
    for (const int64_t stride : table.strides(rows[i])) all_strides.push_back(stride);
    if (rows[i].placement == 0) continue;
    placed.push_back(i);
    for (const int64_t size : table.whole_shape(rows[i])) shapes.push_back(size);
  }
  const auto dtypes = Column<uint8_t>(builder, rows, &TensorRow::dtype);
  const auto ranks = Column<uint8_t>(builder, rows, &TensorRow::rank);
  const auto dimensions = builder.CreateVector(shapes);
  const auto nan = counts(&Summary::nan), positive_inf = counts(&Summary::positive_inf);
  const auto negative_inf = counts(&Summary::negative_inf), zero = counts(&Summary::zero);
  const auto negative = counts(&Summary::negative);
  const auto min = column(&Summary::min), max = column(&Summary::max), mean = column(&Summary::mean);
  const auto abs_mean = column(&Summary::abs_mean), deviation = column(&Summary::deviation);
  const auto fingerprint = column(&Summary::fingerprint);
  const auto change_rows = builder.CreateVector(changed);
  const auto change_mean = Column<double>(builder, changed, [&](uint32_t row) { return rows[row].change->abs_mean; });
  const auto change_max = Column<double>(builder, changed, [&](uint32_t row) { return rows[row].change->abs_max; });
  const auto skips = Tables(builder, table.skip_reasons, [&](const auto& skip) {
    return fb::CreateSkip(builder, skip.first, builder.CreateSharedString(skip.second));
  });
  const bool any_arguments = table.arguments.find_first_not_of('\0') != std::string::npos;
  const auto arguments = any_arguments ? EncodeTexts(builder, table.arguments) : VectorOffset<uint8_t>();
  const auto collectives = Tables(builder, table.collectives, [&](const CollectiveOp& op) {
    const auto group = builder.CreateSharedString(op.group), members = builder.CreateSharedString(op.ranks);
    return fb::CreateCollective(builder, op.position, group, members, op.sequence, op.completed);
  });
  const auto placements =
      Tables(builder, table.placements, [&](const std::string& text) { return builder.CreateString(text); });
  const auto placed_as =
      placed.empty() ? VectorOffset<uint16_t>() : Column<uint16_t>(builder, rows, &TensorRow::placement);
  const auto own_fingerprints =
      placed.empty() ? VectorOffset<uint64_t>()
                     : Column<uint64_t>(builder, placed, [&](uint32_t row) { return rows[row].own_fingerprint; });
  const bool partial = std::ranges::any_of(rows, [](const TensorRow& row) { return row.summary.unknown != 0; });
  const auto unknown = partial ? column(&Summary::unknown) : VectorOffset<uint8_t>();
  const auto stated_l2 = partial ? column(&Summary::stated_l2) : VectorOffset<float>();
  const auto is_estimate = [&](uint32_t row) { return rows[row].change->estimated; };
  const auto estimated = std::ranges::any_of(changed, is_estimate) ? Column<uint8_t>(builder, changed, is_estimate)
                                                                   : VectorOffset<uint8_t>();
  const auto strided_rows = strided.empty() ? VectorOffset<uint32_t>() : builder.CreateVector(strided);
  const auto strides = strided.empty() ? VectorOffset<int64_t>() : builder.CreateVector(all_strides);
  return Finish(builder,
                fb::CreateSummaries(builder, dtypes, ranks, dimensions, nan, positive_inf, negative_inf, zero, negative,
                                    min, max, mean, abs_mean, deviation, fingerprint, change_rows, change_mean,
                                    change_max, skips, collectives, arguments, placements, placed_as, own_fingerprints,
                                    unknown, stated_l2, estimated, strided_rows, strides));
}

Bytes Encode(const Commit& commit) {
  Builder builder;
  std::vector<fb::Block> all_blocks;
  for (const StoredValue& value : commit.values) {
    for (const BlockRef& block : value.blocks) all_blocks.emplace_back(block.offset, block.id.low, block.id.high);
  }
  const auto programs = builder.CreateVector(commit.programs);
  const auto order = commit.order.empty() ? VectorOffset<uint32_t>() : builder.CreateVector(commit.order);
  const auto rows = Column<uint32_t>(builder, commit.values, &StoredValue::row);
  const auto counts =
      Column<uint32_t>(builder, commit.values, [](const StoredValue& value) { return value.blocks.size(); });
  const auto blocks = builder.CreateVectorOfStructs(all_blocks);
  const StepFacts& facts = commit.facts;
  const auto tags = EncodeKeyValues(builder, facts.tags);
  const auto events = commit.draft_events.empty() ? 0 : EncodeEvents(builder, commit.draft_events);
  return Finish(
      builder, fb::CreateCommit(builder, facts.previous, programs, order, commit.summaries, commit.events, rows, counts,
                                blocks, facts.begin_ns, facts.end_ns, facts.interrupted, tags, events));
}

Bytes Encode(const std::vector<Event>& events) {
  Builder builder;
  return Finish(builder, fb::CreateEvents(builder, EncodeEvents(builder, events)));
}

Bytes Encode(const RollUp& rollup) {
  Builder builder;
  const std::vector<RollUpRow>& rows = rollup.rows;
  const auto extreme = [&](Extreme RollUpRow::*field) {
    const auto values = Column<double>(builder, rows, [field](const RollUpRow& row) { return (row.*field).value; });
    return std::pair(values,
                     Column<int64_t>(builder, rows, [field](const RollUpRow& row) { return (row.*field).step; }));
  };
  const auto steps = builder.CreateVector(rollup.steps);
  const auto names = Tables(builder, rows, [&](const RollUpRow& row) { return builder.CreateString(row.name); });
  const auto slots = Column<uint32_t>(builder, rows, &RollUpRow::slot);
  const auto kinds = Column<uint8_t>(builder, rows, &RollUpRow::kind);
  const auto samples = Column<uint64_t>(builder, rows, &RollUpRow::samples);
  const auto skipped = Column<uint64_t>(builder, rows, &RollUpRow::skipped);
  const auto nan = Column<uint64_t>(builder, rows, &RollUpRow::nan);
  const auto inf = Column<uint64_t>(builder, rows, &RollUpRow::inf);
  const auto first_non_finite = Column<int64_t>(builder, rows, &RollUpRow::first_non_finite_step);
  const auto min = extreme(&RollUpRow::min), max = extreme(&RollUpRow::max);
  const auto lowest = extreme(&RollUpRow::lowest_abs_mean), highest = extreme(&RollUpRow::highest_abs_mean);
  return Finish(builder, fb::CreateRollUp(builder, steps, rollup.event_frames, rollup.overflows, rollup.losses, names,
                                          slots, kinds, samples, skipped, nan, inf, first_non_finite, min.first,
                                          min.second, max.first, max.second, lowest.first, lowest.second, highest.first,
                                          highest.second, rollup.late_frames, rollup.first_repeat));
}

Bytes Encode(const SegmentIndex& index) {
  Builder builder;
  const auto frames = [&](const std::vector<FrameRef>& refs) {
    std::vector<fb::FrameRef> structs;
    structs.reserve(refs.size());
    for (const FrameRef& ref : refs) structs.emplace_back(ref.step, ref.offset);
    return builder.CreateVectorOfStructs(structs);
  };
  const auto commits = frames(index.commits), programs = frames(index.programs), events = frames(index.events);
  return Finish(builder, fb::CreateIndex(builder, commits, programs, events, frames(index.drafts)));
}

Bytes Encode(const Ledger& ledger) {
  Builder builder;
  const auto runs_of = [&](const FileRuns& files) {
    std::vector<fb::FileRun> runs;
    runs.reserve(files.runs.size());
    for (const FileRun& run : files.runs) runs.emplace_back(static_cast<uint32_t>(run.kind), run.first, run.last);
    return builder.CreateVectorOfStructs(runs);
  };
  const auto shared = [&](const std::string& text) { return builder.CreateSharedString(text); };
  const auto attempts = Tables(builder, ledger.attempts, [&](const AttemptEntry& entry) {
    const auto evicted = runs_of(entry.evicted), lost = runs_of(entry.lost), rollups = runs_of(entry.rollups);
    const auto cut_short = builder.CreateVector(entry.cut_short), names = builder.CreateVector(entry.name_hashes);
    const auto job = EncodeJobTie(builder, entry.job);
    flatbuffers::Offset<fb::Ending> ending;
    if (const std::optional<Ending>& end = entry.ending) {
      const std::array texts = {shared(end->type),       shared(end->message),           shared(end->source),
                                shared(end->op),         shared(end->op_type),           shared(end->op_source),
                                shared(end->lines.text), shared(end->lines.user_source), shared(end->lines.user_text)};
      ending = fb::CreateEnding(builder, static_cast<uint8_t>(end->cause), texts[0], texts[1], texts[2],
                                end->follows_peer, end->step, end->time_ns, texts[3], texts[4], texts[5],
                                static_cast<uint8_t>(end->phase), texts[6], texts[7], texts[8]);
    }
    return fb::CreateAttemptEntry(builder, entry.attempt, entry.first_step, entry.last_step, entry.closed,
                                  entry.last_segment, evicted, cut_short, lost, job, names, ending, rollups,
                                  entry.unjudged_steps);
  });
  const auto encode_pin = [&](const Pin& pin) {
    const std::array texts = {shared(pin.reason), shared(pin.tensor), shared(pin.op_type), shared(pin.source)};
    return fb::CreatePin(builder, pin.attempt, pin.step, texts[0], texts[1], pin.first_segment, pin.segment,
                         pin.last_segment, texts[2], texts[3], static_cast<uint8_t>(pin.phase), pin.harmful);
  };
  const auto pins = Tables(builder, ledger.pins, encode_pin), findings = Tables(builder, ledger.findings, encode_pin);
  return Finish(builder, fb::CreateLedger(builder, attempts, pins, findings));
}

}  // namespace steptape
