#include "tests/support/scratch.h"

#include <fmt/core.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace steptape::testing {

TraceTest::TraceTest() : directory_(::testing::TempDir() + "steptape-XXXXXX") {
  if (mkdtemp(directory_.data()) == nullptr) throw std::runtime_error("cannot make " + directory_);
  path_ = directory_ + "/run";
}

TraceTest::~TraceTest() {
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

CheckReport TraceTest::CheckRules(const std::vector<std::string>& rules, CheckOptions options) const {
  for (const std::string& rule : rules) options.rules.push_back(Must(ParseRule(rule)));
  return Must(Check(path_, std::move(options)));
}

std::vector<std::string> TraceTest::Gaps() const {
  std::vector<std::string> gaps;
  for (const Gap& gap : Must(Verify(path_)).gaps) gaps.push_back(gap.Describe());
  return gaps;
}

std::string TraceTest::File(const std::string& extension, int segment) const {
  return fmt::format("{}/rank0-attempt0-{:06}.{}", path_, segment, extension);
}

std::vector<double> ValuesOf(Trace& trace, std::string_view name, int64_t step, std::optional<uint32_t> call) {
  const std::shared_ptr<const Step> loaded = Must(trace.Load(step));
  const Tensor tensor = Must(FindTensor(*loaded, name, call));
  const Bytes bytes = Must(tensor.ReadValues());
  std::vector<double> numbers(tensor.summary()->count);
  ToDoubles(NumberType(tensor.row().dtype), bytes.data(), numbers.size(), numbers.data());
  return numbers;
}

std::vector<std::string> NamesIn(const Step& step) {
  std::vector<std::string> names;
  for (const Entry& entry : step.layout->entries()) names.push_back(entry.node->name);
  return names;
}

std::vector<std::string> HitsOf(const CheckReport& report) {
  std::vector<std::string> hits;
  for (const ListedHit& hit : ListHits(report, report.hit_count())) {
    const int code = hit.error_code;
    hits.push_back(fmt::format("{} {}{}", FormatStep(hit.place.step), hit.place.tensor,
                               code == 0 ? "" : fmt::format("!{}", code)));
  }
  return hits;
}

std::string ReadFile(const std::string& path) { return Must(ReadSmallFile(path, uint64_t{1} << 30)); }

void WriteFile(const std::string& path, std::string_view contents) {
  std::filesystem::remove(path);  // Truncating instead would make some file systems wait for the disk.
  std::ofstream(path, std::ios::binary) << contents;
}

}  // namespace steptape::testing
