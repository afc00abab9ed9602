#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "steptape/result.h"

// Each verb's arguments, and the function that carries it out. main.cc alone knows how they are spelled.
namespace steptape::cli {

// As for diff and grep.
enum class Exit { kClean = 0, kFindings = 1, kError = 2, kNotRecorded = 3 };

struct TraceArguments {
  std::string path;
  std::optional<uint32_t> rank;
  std::optional<uint32_t> attempt;
  bool json = false;
};

// For the verbs that can execute steps to get the values that were not kept.
struct RecomputeArguments {
  bool recompute = false;
  std::vector<std::string> checkpoints;
};

// For the verbs that can run on a cluster.
struct ClusterArguments {
  std::optional<std::string> ray;
};

struct RecordArguments {
  std::vector<std::string> command;
  // By the names of steptape.torch.record's options, and "output". A repeated flag gives a list.
  std::map<std::string, std::vector<std::string>> options;
};
// Becomes the command, so it returns only if that fails.
Result<Exit> Record(const RecordArguments& arguments);

Result<Exit> Info(const TraceArguments& arguments);

struct LsArguments : TraceArguments {
  std::string pattern = "*";
  std::optional<std::string> step;
};
Result<Exit> Ls(const LsArguments& arguments);

struct ShowArguments : TraceArguments, RecomputeArguments {
  std::string tensor;
  std::optional<std::string> step;
  std::string steps = "all";
  std::optional<uint32_t> call;
  bool values = false;
  std::optional<std::string> slice;
};
Result<Exit> Show(const ShowArguments& arguments);

struct RuleArguments {
  std::vector<std::string> rules;
  std::vector<std::string> rules_files;
  std::string steps = "all";
};

struct CheckArguments : TraceArguments, RuleArguments, RecomputeArguments, ClusterArguments {
  std::optional<uint64_t> max_hits;
  bool follow = false;
};
Result<Exit> Check(const CheckArguments& arguments);

struct ReportArguments : TraceArguments, RuleArguments {
  std::string output;
};
Result<Exit> Report(const ReportArguments& arguments);

struct ViewArguments : TraceArguments, RecomputeArguments {
  std::string other_path;
  std::optional<int> port;
  bool no_browser = false;
};
// It returns only if it fails.
Result<Exit> View(const ViewArguments& arguments);

struct WhyArguments : TraceArguments {
  std::optional<std::string> tensor;
  std::optional<std::string> step;
  std::optional<uint32_t> call;
  bool all = false;
};
Result<Exit> Why(const WhyArguments& arguments);

struct DebugArguments : TraceArguments, RecomputeArguments {
  struct Input {
    bool is_file;
    std::string text;
  };
  std::vector<Input> inputs;  // In the order given.
  bool batch = false;
  bool echo = false;
};
Result<Exit> Debug(const DebugArguments& arguments);

struct DiffArguments : TraceArguments, ClusterArguments {
  std::string other_path;
  bool ranks = false;
  std::optional<uint32_t> attempt_a;
  std::optional<uint32_t> attempt_b;
  std::string steps = "all";
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  bool close = false;
  std::optional<double> rtol;
  std::optional<double> atol;
  bool recompute = false;
};
Result<Exit> Diff(const DiffArguments& arguments);

struct RerunArguments : TraceArguments, RecomputeArguments {
  std::optional<std::string> steps;
  std::string dtype;
};
Result<Exit> Rerun(const RerunArguments& arguments);

struct ExtractArguments : TraceArguments, RecomputeArguments {
  std::string steps;
  std::string output;
  std::optional<std::string> op;
  uint32_t call = 0;
};
Result<Exit> Extract(const ExtractArguments& arguments);

struct SnapshotArguments : TraceArguments {
  double timeout_seconds = 10;
};
Result<Exit> Snapshot(const SnapshotArguments& arguments);

struct VerifyArguments : TraceArguments, ClusterArguments {};
Result<Exit> Verify(const VerifyArguments& arguments);

struct ImportArguments {
  std::vector<std::string> sources;
  std::string output;
  std::vector<std::string> keep;
  std::string keep_steps = "all";
  bool no_values = false;
  bool json = false;
};
Result<Exit> Import(const ImportArguments& arguments);

struct ExportArguments : TraceArguments, RecomputeArguments {
  std::string format;
  std::string output;
  std::optional<std::string> steps;
  std::vector<std::string> tensors;
  std::vector<std::string> rules;
};
Result<Exit> Export(const ExportArguments& arguments);

struct RecoverArguments : TraceArguments {
  std::string output;
};
Result<Exit> Recover(const RecoverArguments& arguments);

struct ReplayArguments : TraceArguments, RecomputeArguments {
  std::string address;
  std::optional<std::string> start_step;
  std::string backend = "GPU";
  std::optional<std::string> version;
  std::vector<std::string> graph_files;
  double timeout_seconds = 5;
  double reconnect_seconds = 60;
  bool wait = false;
  int heartbeat_seconds = 5;
  bool no_prompt = false;
  std::string script;
  std::string transcript;
  std::string expected;
  std::vector<std::string> faults;
  uint64_t seed = 0;
};
Result<Exit> Replay(const ReplayArguments& arguments);

struct SynthArguments {
  std::string scenario;
  std::string output;
  std::optional<uint64_t> seed;
  bool json = false;
};
Result<Exit> Synth(const SynthArguments& arguments);

}  // namespace steptape::cli
