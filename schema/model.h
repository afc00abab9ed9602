#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/hash.h"
#include "core/summary/summary.h"
#include "steptape/kinds.h"
#include "steptape/meaning.h"

// The contents of frames, as plain values. trace.fbs says what each field means.
namespace steptape {

using KeyValues = std::vector<std::pair<std::string, std::string>>;

struct SegmentId {
  uint32_t rank = 0;
  uint32_t attempt = 0;
  uint32_t segment = 0;
  auto operator<=>(const SegmentId&) const = default;
};

struct JobTie {
  uint64_t launch = 0;
  bool shared = false;
  bool restarted = false;
  std::optional<uint32_t> resumes = {};
  int64_t start_step = 0;
  bool run_id_from_scheduler = false;
};

struct SegmentInfo {
  SegmentId id;
  std::string run_id;
  uint32_t world_size = 1;
  int64_t started_ns = 0;
  std::string writer;
  KeyValues environment;
  KeyValues options;
  int64_t every = 1;
  JobTie job = {};
};

// The key in SegmentInfo::environment of a trace that no run made. Its value says where it came from.
inline constexpr std::string_view kSyntheticKey = "steptape.synthetic";
// The same for a trace that was made from another tool's files. Its value names their format.
inline constexpr std::string_view kImportedKey = "steptape.imported";

struct Edge {
  std::string tensor;
  int32_t call = kLatestCall;
};

// What a traceback would show beside a "file:line". Any of it may be empty.
struct SourceLines {
  std::string text = {};
  std::string user_source = {};  // The nearest "file:line" outside installed packages, which may be the same line.
  std::string user_text = {};
  std::string fused = {};  // As in Origin. schema/fused_ops.h reads it.
};

// An op, or a tensor that no op made: a parameter, a gradient, an input.
struct Node {
  std::string name;
  std::string type;
  std::string scope;
  std::string source;
  std::string device;
  Kind kind = Kind::kOutput;
  Phase phase = Phase::kForward;
  int32_t stream = kNoId;
  int64_t task = kNoId;
  uint32_t outputs = 0;
  std::vector<Edge> inputs;
  Edge forward;
  Meaning meaning = {};
  std::string owner = {};  // The name of the parameter that it belongs to.
  SourceLines lines = {};

  bool Has(Effect effect) const { return meaning.effects.Has(effect); }
  bool Is(TensorRole role) const { return meaning.role == role; }
};

// The graphs of the passes that run without gradients. The training pass has the empty name.
inline constexpr std::string_view kEvaluationPass = "evaluation";
constexpr bool IsSidePass(std::string_view graph) {
  return graph == kEvaluationPass || graph == "generation" || graph == "rollout" || graph == "no_grad";
}

struct Program {
  std::string graph;
  std::vector<Node> nodes;
};

struct TensorRow {
  Summary summary;
  uint32_t first_dimension = 0;  // In TensorTable::dimensions.
  uint8_t rank = 0;
  DType dtype = DType::kUnknown;  // Unknown exactly if the tensor was skipped.
  uint16_t placement = 0;         // In TensorTable::placements, counted from 1. 0 is none.
  std::optional<Change> change;
  uint64_t own_fingerprint = 0;  // If it is placed.
  uint32_t first_stride = 0;     // In TensorTable::dimensions, or 0 if it was row-major.

  bool skipped() const { return dtype == DType::kUnknown; }
};

struct CollectiveOp {
  uint32_t position = 0;
  std::string group;
  std::string ranks;
  int64_t sequence = 0;
  bool completed = false;
};

struct TensorTable {
  std::vector<TensorRow> rows;
  std::vector<int64_t> dimensions;
  std::vector<std::pair<uint32_t, std::string>> skip_reasons;  // By row, ascending.
  std::string arguments = {};  // Those of each op, in execution order, each ended by a NUL. Empty if no op has any.
  std::vector<std::string> placements = {};
  std::vector<CollectiveOp> collectives = {};  // By position, ascending.

  Span<int64_t> shape(const TensorRow& row) const { return {dimensions.data() + row.first_dimension, row.rank}; }
  Span<int64_t> whole_shape(const TensorRow& row) const {
    return {dimensions.data() + row.first_dimension + (row.placement > 0 ? row.rank : 0), row.rank};
  }
  // Empty if it was row-major.
  Span<int64_t> strides(const TensorRow& row) const {
    return {dimensions.data() + row.first_stride, row.first_stride > 0 ? row.rank : size_t{0}};
  }
  // Gives a placement to the row whose shape was the last to be added.
  void Place(TensorRow& row, std::string_view placement, Span<int64_t> shape_of_whole) {
    dimensions.insert(dimensions.end(), shape_of_whole.begin(), shape_of_whole.end());
    row.placement = std::ranges::find(placements, placement) - placements.begin() + 1;
    if (row.placement > placements.size()) placements.emplace_back(placement);
  }
};

struct BlockRef {
  uint64_t offset = 0;
  ContentId id;
};

struct StoredValue {
  uint32_t row = 0;
  std::vector<BlockRef> blocks;
};

// In place of Commit::previous, for the initial state.
inline constexpr int64_t kNoStep = -2;

// What the recorder knows about a step as a whole.
struct StepFacts {
  int64_t previous = kNoStep;
  int64_t begin_ns = 0;
  int64_t end_ns = 0;
  bool interrupted = false;
  KeyValues tags;
};

enum class EventKind : uint8_t {
  kScalar,
  kTensor,
  kHistogram,
  kImage,
  kCheckpoint,
  kOverflow,
  kTrigger,
  kLoss,
  kStateKept,
  kThinned,  // `count` calls of the pass `name` were finite and are left out. They came after `task` of the step's ops.
  kMemory,   // These three are written and read by schema/run_facts.h.
  kHeldGraph,
  kLoader,
};
std::string_view Name(EventKind kind);
// The first four are those of LoggedAs.
constexpr EventKind EventKindOf(LoggedAs logged) { return static_cast<EventKind>(logged); }
constexpr bool IsLogged(EventKind kind) { return kind <= EventKind::kImage; }

struct Event {
  EventKind kind = EventKind::kScalar;
  std::string name = {};
  double value = 0;
  int32_t stream = kNoId;
  int64_t task = kNoId;
  uint64_t count = 0;
  std::string detail = {};
};

struct Commit {
  StepFacts facts;
  std::vector<uint64_t> programs;
  std::vector<uint32_t> order;
  uint64_t summaries = 0;
  uint64_t events = 0;
  std::vector<StoredValue> values;  // By row, ascending.
  std::vector<Event> draft_events = {};
};

// MindSpore's working copies of parameters, which a checkpoint leaves out.
constexpr bool IsTemporary(std::string_view name) { return name.ends_with("_temp") && name != "_temp"; }

// The scalars by which a gradient scaler is known: what it multiplied the loss by, and 1 if it skipped the update.
inline constexpr std::string_view kLossScale = "scaler.scale";
inline constexpr std::string_view kUpdateSkipped = "scaler.skipped";
// The norm of all gradients of the first optimizer. Those of the others have their numbers after it.
inline constexpr std::string_view kGradientNorm = "grad_norm";
// Logged in the first step after a script has made another optimizer.
inline constexpr std::string_view kNewOptimizer = "optimizer.new";

// The names of loss events.
inline constexpr std::string_view kLostValues = "values";        // Their summaries are there.
inline constexpr std::string_view kLostSummaries = "summaries";  // All of the step's. Its order is there.
inline constexpr std::string_view kLostRecords = "records";      // Ops, tensors or events that left no other mark.
inline constexpr std::string_view kLostSteps = "steps";          // Whole steps next to the one that has the event.

Event LossEvent(std::string_view what, uint64_t count, std::string_view cause);

// After a parameter's name, for its tensor of Kind::kBefore. The step before that tensor's has a kStateKept event,
// whose count is the later step's number.
inline constexpr std::string_view kBeforeSuffix = ".before";

struct Extreme {
  double value;
  int64_t step = kNoStep;
};

struct RollUpRow {
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  std::string name;
  uint32_t slot = 0;
  Kind kind = Kind::kOutput;
  uint64_t samples = 0;
  uint64_t skipped = 0;
  uint64_t nan = 0;
  uint64_t inf = 0;
  int64_t first_non_finite_step = kNoStep;
  Extreme min = {kInfinity};
  Extreme max = {-kInfinity};
  Extreme lowest_abs_mean = {kInfinity};
  Extreme highest_abs_mean = {-kInfinity};
};

struct RollUp {
  std::vector<int64_t> steps;
  uint64_t event_frames = 0;
  uint64_t overflows = 0;
  uint64_t losses = 0;
  std::vector<RollUpRow> rows;
  uint64_t late_frames = 0;
  int64_t first_repeat = kNoStep;
};

struct FrameRef {
  int64_t step = 0;
  uint64_t offset = 0;
  auto operator<=>(const FrameRef&) const = default;
};

struct SegmentIndex {
  std::vector<FrameRef> commits;
  std::vector<FrameRef> programs;
  std::vector<FrameRef> events;
  std::vector<FrameRef> drafts = {};
  bool operator==(const SegmentIndex&) const = default;
};

// Where in a run something is.
struct Place {
  int64_t step = kInitialStep;
  uint32_t attempt = 0;
  uint32_t rank = 0;
  std::string tensor;
  uint32_t call = 0;
  std::string op_type;
  std::string scope;
  Phase phase = Phase::kForward;
  std::string source;
  bool whole = false;  // It is joined from the parts of several ranks, of which `rank` is one.
  SourceLines lines = {};
  std::string graph = {};
};

// A logged scalar reads as a float64 tensor with this summary.
Summary SummarizeScalar(double value);
// The names of the scalars among `events`, in order, and their rows.
std::vector<std::string> ScalarNames(const std::vector<Event>& events);
void AppendScalarRows(const std::vector<Event>& events, std::vector<TensorRow>& rows);

}  // namespace steptape
