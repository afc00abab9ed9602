// Any bytes, as each of the other tools' files, and as the name of one. The first byte picks the parser.
#include <cstdlib>

#include "core/strided.h"
#include "core/summary/summary.h"
#include "tools/convert/formats/ascend.h"
#include "tools/convert/formats/checkpoints.h"
#include "tools/convert/formats/file_name.h"
#include "tools/convert/formats/graph.h"
#include "tools/convert/formats/npy.h"
#include "tools/convert/formats/statistics.h"

namespace steptape::convert {
namespace {

void Require(bool holds) {
  if (!holds) std::abort();
}

// Whatever a parser gives, the recorder must be able to read all of it.
void Touch(const std::string& /*name*/, const Array& array) {
  if (!array.skipped.empty()) return;
  Require(Validate(array.view()).ok());
  std::ignore = FingerprintOf(array.view());
}

void FuzzAscend(const Blob& file) {
  const Result<AscendDump> dump = ParseAscendDump(file);
  if (!dump.ok()) return;
  for (const auto* operands : {&dump->inputs, &dump->outputs}) {
    for (const auto& [array, layout] : *operands) {
      Touch("", array);
      std::ignore = ParseOverflowPayload(array.data.bytes);
      if (!array.skipped.empty()) continue;
      if (const Result<Array> host = ToHostLayout(array, layout); host.ok()) Touch("", *host);
    }
  }
}

void FuzzStatistics(std::string_view text) {
  const Result<Statistics> statistics = ParseStatistics(text, /*trust_means=*/false);
  if (!statistics.ok()) return;
  for (const StatedTensor& tensor : statistics->tensors) {
    const Summary& s = tensor.summary;
    Require(!tensor.skipped.empty() || s.nan + s.inf() + s.zero + s.negative <= s.count);
  }
}

void FuzzName(std::string_view name) {
  std::ignore = ParseDumpName(name);
  std::ignore = NameOfFile(name);
  const std::string safe = SafeFileName(name);
  Require(safe.size() < 200 && !safe.starts_with('.') && safe.find_first_of({"/\0", 2}) == std::string::npos);
  const std::string_view a = name.substr(0, name.size() / 2), b = name.substr(name.size() / 2);
  Require(a == b || NaturallyBefore(a, b) != NaturallyBefore(b, a));
}

void Fuzz(uint8_t choice, const Blob& file) {
  switch (choice % 9) {
    case 0:
      std::ignore = ReadNpy(file, "", Touch);
      return;
    case 1:
      std::ignore = ReadNpz(file, Touch);
      return;
    case 2:
      std::ignore = ReadCkpt(file, Touch);
      return;
    case 3:
      std::ignore = ReadSafetensors(file, Touch);
      std::ignore = ParseSafetensorsIndex(file.text());
      return;
    case 4:
      std::ignore = ParseGraph(file.text());
      return;
    case 5:
      return FuzzAscend(file);
    case 6:
      std::ignore = ParseOverflowJson(file.text());
      return;
    case 7:
      return FuzzStatistics(file.text());
    default:
      return FuzzName(file.text());
  }
}

}  // namespace
}  // namespace steptape::convert

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size > 0) steptape::convert::Fuzz(data[0], {{data + 1, size - 1}});
  return 0;
}
