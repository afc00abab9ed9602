#pragma once

#include "tools/convert/formats/array.h"
#include "tools/convert/formats/device_layout.h"

namespace steptape::convert {

// The binary dump of one op, as Ascend devices and GraphEngine write it.
struct AscendDump {
  struct Operand {
    Array array;  // As on the device.
    DeviceLayout layout;
  };
  std::string op_name;  // With its scope. Old files have none.
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  Status damage;  // Why some of them are skipped, although they should be there.
};
Result<AscendDump> ParseAscendDump(const Blob& file);

struct OverflowReport {
  int32_t stream;
  int64_t task;
  bool operator==(const OverflowReport&) const = default;
};
// The ops whose status is set, in the only output of an Opdebug file. It may be of either generation.
Result<std::vector<OverflowReport>> ParseOverflowPayload(ByteSpan payload);
// The same from the JSON to which MindSpore converts that.
Result<std::vector<OverflowReport>> ParseOverflowJson(std::string_view text);

}  // namespace steptape::convert
