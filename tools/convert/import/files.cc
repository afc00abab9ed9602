#include <algorithm>

#include "core/errors.h"
#include "core/text.h"
#include "tools/convert/formats/checkpoints.h"
#include "tools/convert/formats/file_name.h"
#include "tools/convert/formats/naming.h"
#include "tools/convert/formats/npy.h"
#include "tools/convert/import/importers.h"
#include "tools/convert/import/shards.h"

namespace steptape::convert {
namespace {

constexpr std::string_view kDigits = "0123456789";

// The files that make up one step of one rank.
struct Group {
  std::string name;
  std::vector<const TensorFile*> files = {};
  int64_t step = 0;
};

bool HasNumber(std::string_view name) { return name.find_first_of(kDigits) != std::string_view::npos; }

// Arrays belong to their folder. So does a file of several, unless it is named or has a number.
std::map<uint32_t, std::vector<Group>> GroupByRank(const std::vector<TensorFile>& files) {
  std::map<uint32_t, std::vector<Group>> ranks;
  std::map<std::pair<uint32_t, std::string>, size_t> indexes;
  for (const TensorFile& file : files) {
    uint32_t rank = 0;
    Path name;
    for (const Path& folder : file.name.parent_path()) {
      const std::optional<int64_t> number =
          NumberAfter(folder.native().starts_with("rank_") ? "rank_" : "rank", folder.native());
      const bool is_rank = number && *number < std::numeric_limits<int32_t>::max();
      rank = is_rank ? *number : rank;
      if (!is_rank) name /= folder;
    }
    if (file.format != TensorFormat::kNpy && (file.named || HasNumber(StemOf(file)))) name /= StemOf(file);
    std::vector<Group>& groups = ranks[rank];
    const auto [index, added] = indexes.try_emplace({rank, name}, groups.size());
    if (added) groups.push_back({name});
    groups[index->second].files.push_back(&file);
  }
  return ranks;
}

std::vector<std::string_view> NumbersIn(std::string_view name) {
  std::vector<std::string_view> numbers;
  for (size_t at = name.find_first_of(kDigits); at != std::string_view::npos; at = name.find_first_of(kDigits)) {
    name.remove_prefix(at);
    name.remove_prefix(numbers.emplace_back(name.substr(0, name.find_first_not_of(kDigits))).size());
  }
  return numbers;
}

// The step that each name gives, if they differ in one number alone. One name alone must call its number a step.
std::optional<std::vector<int64_t>> StepsInNames(const std::vector<Group>& groups) {
  const std::vector<std::string_view> first = NumbersIn(groups.front().name);
  std::set<size_t> varying;
  for (const Group& group : groups) {
    const std::vector<std::string_view> numbers = NumbersIn(group.name);
    if (numbers.size() != first.size() || first.empty()) return std::nullopt;
    for (size_t i = 0; i < first.size(); ++i) {
      if (numbers[i] != first[i]) varying.insert(i);
    }
  }
  if (groups.size() == 1 && NumberAfter("step_", groups.front().name)) varying.insert(0);
  if (varying.size() != 1) return std::nullopt;
  std::vector<int64_t> steps;
  steps.reserve(groups.size());
  for (const Group& group : groups)
    steps.push_back(NumberAfter("", NumbersIn(group.name)[*varying.begin()]).value_or(-1));
  const bool usable = std::ranges::min(steps) >= 0 && std::set(steps.begin(), steps.end()).size() == steps.size();
  return usable ? std::optional(steps) : std::nullopt;
}

void NumberSteps(std::vector<Group>& groups, ImportJob& job) {
  const auto initial = std::ranges::find(groups, "step_initial", &Group::name);
  std::optional<Group> before;
  if (initial != groups.end() && groups.size() > 1) {
    before = {initial->name, initial->files, kInitialStep};
    groups.erase(initial);
  }
  // A shell's wildcard puts 10 before 9.
  if (std::ranges::all_of(groups, [](const Group& group) { return HasNumber(Path(group.name).filename().native()); }))
    std::ranges::sort(groups, NaturallyBefore, &Group::name);
  const std::optional<std::vector<int64_t>> steps = StepsInNames(groups);
  if (!steps && groups.size() > 1)
    job.Note("numbers", "The names give no steps, so these count from 0, and are not those of the run.");
  for (size_t i = 0; i < groups.size(); ++i) groups[i].step = steps ? (*steps)[i] : static_cast<int64_t>(i);
  if (before) groups.push_back(*before);
  std::ranges::sort(groups, {}, &Group::step);
}

Status Read(const TensorFile& file, const ArrayVisitor& visit) {
  STEPTAPE_ASSIGN(const Blob contents, Blob::Read(file.path));
  if (file.format == TensorFormat::kNpz) return ReadNpz(contents, visit);
  if (file.format == TensorFormat::kSafetensors ||
      (file.format == TensorFormat::kCkpt && IsSafetensors(contents.bytes)))
    return ReadSafetensors(contents, visit);
  if (file.format == TensorFormat::kCkpt) return ReadCkpt(contents, visit);
  return ReadNpy(contents, NameOfFile(file.path.stem().native()), visit);
}

void Record(const Group& group, Recorder& recorder, ImportJob& job) {
  std::set<std::string> stems, taken;
  for (const TensorFile* file : group.files) stems.insert(file->format == TensorFormat::kNpy ? "" : StemOf(*file));
  ReportMissingShards(group.files, job);
  for (const TensorFile* file : group.files) {
    std::set<std::string> awaited(file->listed.begin(), file->listed.end());
    const bool prefixed = stems.size() > 1 && file->format != TensorFormat::kNpy;
    std::vector<std::string> skipped;
    const Status read = Read(*file, [&](const std::string& own_name, const Array& array) {
      awaited.erase(own_name);
      const std::string name = prefixed ? fmt::format("{}/{}", ValidUtf8(StemOf(*file)), own_name) : own_name;
      const Kind kind = IsCheckpoint(file->format) ? KindOfHeld(own_name) : Kind::kOutput;
      if (IsHeld(kind) && !taken.insert(name).second)
        return job.Complain(file->path, fmt::format("its step has {} already", name));
      const bool trained = kind == Kind::kParameter || (kind == Kind::kState && IsOptimizerState(own_name));
      recorder.Op({.name = name,
                   .outputs = {array.view()},
                   .phase = trained ? Phase::kOptimizer : Phase::kForward,
                   .kind = kind});
      job.report().tensors += array.skipped.empty() ? 1 : 0;
      if (!array.skipped.empty())
        skipped.push_back(fmt::format("{} of {} is not recorded: {}.", own_name, file->path.native(), array.skipped));
    });
    if (!read.ok()) job.Lose(file->path, read.error().message);
    if (read.ok() && !awaited.empty()) {
      job.Lose(file->path, fmt::format("it lacks {} that its index lists, first {}", Counted(awaited.size(), "tensor"),
                                       *awaited.begin()));
    }
    for (size_t i = 0; read.ok() && i < skipped.size(); ++i) job.Note("skipped", skipped[i]);
    job.Advance();
  }
  job.MarkLosses(recorder);
}

}  // namespace

Status ImportFiles(const std::vector<TensorFile>& files, ImportJob& job) {
  job.Expect(files.size());
  job.report().format = std::ranges::all_of(files, IsCheckpoint, &TensorFile::format) ? "checkpoints" : "arrays";
  for (auto& [rank, groups] : GroupByRank(files)) {
    NumberSteps(groups, job);
    const int64_t first = groups[groups.front().step == kInitialStep ? 1 : 0].step;
    STEPTAPE_ASSIGN(Recorder recorder, job.OpenRecorder(rank, first, {}));
    for (const Group& group : groups) {
      const std::string source = group.name.empty() ? group.files.front()->name.filename().native() : group.name;
      const Recorder::Step step =
          group.step == kInitialStep
              ? Recorder::Step()
              : job.BeginStep(recorder, {.number = group.step, .tags = {{"source", ValidUtf8(source)}}});
      Record(group, recorder, job);
    }
    STEPTAPE_TRY(job.Close(recorder, rank));
  }
  return {};
}

}  // namespace steptape::convert
