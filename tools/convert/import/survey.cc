#include "tools/convert/import/survey.h"

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "core/text.h"
#include "tools/convert/formats/checkpoints.h"
#include "tools/convert/formats/dump_name.h"
#include "tools/convert/formats/file_name.h"
#include "tools/convert/formats/npy.h"
#include "tools/convert/import/shards.h"

namespace steptape::convert {
namespace {

namespace fs = std::filesystem;
using Parts = std::vector<std::string>;

struct Listing {
  std::vector<Path> files;
  std::vector<Path> folders;
  std::error_code error;
};

Listing List(const Path& folder) {
  Listing listing;
  for (fs::directory_iterator entry(folder, listing.error), end; entry != end; entry.increment(listing.error)) {
    std::error_code broken_link;
    if (entry->path().filename().native().starts_with('.')) continue;
    (entry->is_directory(broken_link) ? listing.folders : listing.files).push_back(entry->path());
  }
  const auto before = [](const Path& a, const Path& b) { return NaturallyBefore(a.native(), b.native()); };
  std::ranges::sort(listing.files, before);
  std::ranges::sort(listing.folders, before);
  return listing;
}

bool IsOfDump(const Path& file) {
  const std::string name = file.filename();
  return name == kStatisticsFile || name == kMappingFile || ParseDumpName(name).has_value();
}

Path Prefix(const Parts& parts, size_t count) {
  Path path;
  for (size_t i = 0; i < count; ++i) path /= parts[i];
  return path;
}

std::optional<uint32_t> RankAfter(std::string_view prefix, std::string_view name) {
  const std::optional<int64_t> number = NumberAfter(prefix, name);
  return number && *number < std::numeric_limits<int32_t>::max() ? std::optional<uint32_t>(*number) : std::nullopt;
}

// START_TIME/DEVICE/[MODEL/][MODEL_ID/][STEP], which from MindSpore 2.3 on may lie in a folder for each step.
bool PlaceGraphEngine(const Parts& parts, size_t source_depth, DumpFolder& folder) {
  constexpr size_t kTimeDigits = 14, kMostLevels = 4;
  for (size_t below = 1; below <= kMostLevels && below + 1 < parts.size(); ++below) {
    const size_t at = parts.size() - 1 - below;
    const std::optional<uint32_t> device = RankAfter("", parts[at + 1]);
    if (parts[at].size() != kTimeDigits || !NumberAfter("", parts[at]) || !device) continue;
    const std::optional<int64_t> leading = at > source_depth ? NumberAfter("", parts[at - 1]) : std::nullopt;
    const std::optional<int64_t> trailing = below > 1 ? NumberAfter("", parts.back()) : std::nullopt;
    folder.run = Prefix(parts, leading ? at - 1 : at);
    folder.rank = *device;
    folder.started = leading ? "" : parts[at];
    folder.step = leading.value_or(trailing.value_or(0));
    for (size_t i = at + 2; i < parts.size() - (trailing ? 1 : 0); ++i)
      folder.graph += (folder.graph.empty() ? "" : "/") + ValidUtf8(parts[i]);
    return true;
  }
  return false;
}

// rank_R/NET/GRAPH/ITERATION, rank_R/NET/GRAPH/constants, and rank_R/debug_files/[GRAPH/]ITERATION.
bool PlaceMindSpore(const Parts& parts, DumpFolder& folder) {
  const std::optional<int64_t> iteration = NumberAfter("", parts.back());
  folder.constants = parts.back() == "constants";
  for (const size_t below : {3, 2}) {
    if (parts.size() <= below || (!iteration && !folder.constants)) continue;
    const size_t at = parts.size() - 1 - below;
    const std::optional<uint32_t> rank = RankAfter("rank_", parts[at]);
    const bool overflows = parts[at + 1] == "debug_files";
    if (!rank || (below == 2 && !overflows)) continue;
    folder.run = overflows ? Path() : Prefix(parts, at) / "rank_*" / parts[at + 1];
    folder.rank_folder = Prefix(parts, at + 1);
    folder.rank = *rank;
    folder.step = iteration.value_or(0);
    folder.graph = below == 3 ? ValidUtf8(parts[at + 2]) : "";
    return true;
  }
  return folder.constants = false;
}

// device_D/iteration_I as in MindSpore 1.2, or whatever is left of any tree.
void PlaceByLastNames(const Parts& parts, DumpFolder& folder) {
  size_t end = parts.size();
  for (const std::string_view prefix : {"iteration_", "step_", "step", ""}) {
    const std::optional<int64_t> step = end == parts.size() ? NumberAfter(prefix, parts.back()) : std::nullopt;
    folder.step = step.value_or(folder.step);
    end -= step ? 1 : 0;
  }
  const size_t above_step = end;
  for (const std::string_view prefix : {"device_", "rank_", "rank"}) {
    const std::optional<uint32_t> rank = end == above_step ? RankAfter(prefix, parts[end - 1]) : std::nullopt;
    folder.rank = rank.value_or(folder.rank);
    end -= rank ? 1 : 0;
  }
  folder.run = Prefix(parts, end);
}

// A user may name any level of a dump, so the levels above it count too.
DumpFolder LocateInDump(const Path& path, const Path& source) {
  const Path absolute = Absolute(path), root = Absolute(source);
  const Parts parts(absolute.begin(), absolute.end());
  DumpFolder folder = {path};
  if (!PlaceGraphEngine(parts, std::distance(root.begin(), root.end()), folder) && !PlaceMindSpore(parts, folder))
    PlaceByLastNames(parts, folder);
  return folder;
}

Result<TensorFormat> FormatOf(const Path& file) {
  constexpr std::pair<std::string_view, TensorFormat> kExtensions[] = {{".npy", TensorFormat::kNpy},
                                                                       {".npz", TensorFormat::kNpz},
                                                                       {".ckpt", TensorFormat::kCkpt},
                                                                       {".safetensors", TensorFormat::kSafetensors}};
  const std::string extension = Lowercase(file.extension().native());
  for (const auto& [known, format] : kExtensions) {
    if (extension == known) return format;
  }
  STEPTAPE_ASSIGN(const Blob contents, Blob::Read(file));
  if (IsNpy(contents.bytes)) return TensorFormat::kNpy;
  if (IsSafetensors(contents.bytes)) return TensorFormat::kSafetensors;
  if (extension == ".pb" || extension == ".meta") return Invalid("a graph is read only as part of its dump");
  if (std::ranges::count(std::array<std::string_view, 4>{".pt", ".pth", ".pkl", ".bin"}, extension) > 0 &&
      (contents.text().starts_with("PK") || contents.text().starts_with('\x80')))
    return Invalid("it is a pickle, which is never loaded. Save it as safetensors");
  return Invalid("it is of no known format");
}

// What save_pretrained and trainers leave beside the weights: settings, a tokenizer, a model card. None holds tensors.
bool MayDescribeModel(const Path& file) {
  constexpr std::array<std::string_view, 10> kExtensions = {".json", ".jinja",    ".md",  ".model", ".py",
                                                            ".spm",  ".tiktoken", ".txt", ".yaml",  ".yml"};
  constexpr std::array<std::string_view, 3> kNames = {"LICENSE", "NOTICE", "training_args.bin"};
  return std::ranges::count(kExtensions, Lowercase(file.extension().native())) > 0 ||
         std::ranges::count(kNames, file.filename().native()) > 0;
}

class Surveyor {
 public:
  explicit Surveyor(ImportJob& job) : job_(job) {}

  void AddFolder(const Path& folder, const Path& source, const Path& name) {
    std::error_code ignored;
    if (!visited_.insert(fs::weakly_canonical(folder, ignored)).second) return;  // Links may form a loop.
    const Listing listing = List(folder);
    if (listing.error) job_.Complain(folder, "it cannot be listed: " + listing.error.message());
    if (!listing.error && listing.files.empty() && listing.folders.empty() &&
        NumberAfter("", folder.filename().native()))
      job_.Note("empty", fmt::format("{} is empty, and so is no step.", folder.native()));
    if (std::ranges::any_of(listing.files, IsOfDump)) {
      survey_.dump.push_back(LocateInDump(folder, source));
      job_.Expect(listing.files.size());
    } else {
      for (const Path& file : listing.files) AddFile(file, name / file.filename(), /*named=*/false);
    }
    const bool of_rank = NumberAfter("rank_", Absolute(folder).filename().native()).has_value();
    for (const Path& inner : listing.folders) {
      const bool describes = of_rank && (inner.filename() == "graphs" || inner.filename() == "execution_order");
      if (!describes) AddFolder(inner, source, name / inner.filename());
    }
  }

  void AddNamedFile(const Path& file, const Path& name) {
    if (!IsOfDump(file) && Lowercase(file.extension().native()) != ".csv") return AddFile(file, name, /*named=*/true);
    const Path folder = file.has_parent_path() ? file.parent_path() : ".";
    if (survey_.dump.empty() || survey_.dump.back().path != folder || survey_.dump.back().only.empty())
      survey_.dump.push_back(LocateInDump(folder, folder));
    survey_.dump.back().only.push_back(file);
    job_.Expect(1);
  }

  Survey Finish() && {
    ApplyIndexes(indexes_, survey_.files, job_);
    const bool has_model = std::ranges::count(survey_.files, TensorFormat::kSafetensors, &TensorFile::format) > 0;
    for (const auto& [file, cause] : descriptions_) {
      if (has_model) job_.Note("descriptions", fmt::format("{} holds no tensors, and is passed over.", file));
      if (!has_model) job_.Complain(file, cause);
    }
    return std::move(survey_);
  }

 private:
  void AddFile(const Path& file, const Path& name, bool named) {
    if (file.filename() == kIndexFile) return;
    if (CheckpointOfIndex(file.filename().native())) return indexes_.push_back({file, name, named});
    if (!named && file.native().ends_with("-graph.meta")) return;  // ModelCheckpoint writes it beside its checkpoints.
    const Result<TensorFormat> format = FormatOf(file);
    if (!format.ok() && MayDescribeModel(file)) return descriptions_.push_back({file, format.error().message});
    if (!format.ok()) return job_.Complain(file, format.error().message);
    survey_.files.push_back({file, name, *format, named});
  }

  ImportJob& job_;
  Survey survey_;
  std::set<Path> visited_;
  std::vector<IndexFile> indexes_;
  std::vector<Problem> descriptions_;  // They are problems only without a model.
};

}  // namespace

Path Absolute(const Path& path) {
  const Path normal = fs::absolute(path).lexically_normal();
  return normal.has_filename() || !normal.has_relative_path() ? normal : normal.parent_path();
}

std::optional<int64_t> NumberAfter(std::string_view prefix, std::string_view name) {
  constexpr size_t kMostDigits = 18;
  if (!name.starts_with(prefix) || name.find_first_not_of("0123456789", prefix.size()) != std::string_view::npos)
    return std::nullopt;
  return name.size() - prefix.size() <= kMostDigits ? ParseInteger(name.substr(prefix.size())) : std::nullopt;
}

std::vector<Path> FilesIn(const Path& folder) { return List(folder).files; }

Result<Survey> SurveySources(const std::vector<std::string>& sources, ImportJob& job) {
  Surveyor surveyor(job);
  for (const std::string& source : sources) {
    std::error_code error;
    const fs::file_status status = fs::status(source, error);
    if (error) return MakeError(ErrorCode::kNotFound, "cannot read '{}': {}", source, error.message());
    // Several sources are told apart by their whole names.
    const Path name = sources.size() > 1 ? Path(source).lexically_normal() : Path();
    if (fs::is_directory(status)) {
      surveyor.AddFolder(source, source, name);
    } else {
      surveyor.AddNamedFile(source, name.empty() ? Path(source).filename() : name);
    }
  }
  return std::move(surveyor).Finish();
}

}  // namespace steptape::convert
