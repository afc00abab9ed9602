#pragma once

#include <vector>

#include "core/bytes.h"
#include "schema/ledger.h"
#include "schema/model.h"
#include "steptape/result.h"

// Converts between the model and FlatBuffers. Decoding trusts nothing: it verifies the buffer and its meaning, makes
// text valid UTF-8, and fails with kDamaged.
namespace steptape {

Bytes Encode(const SegmentInfo& info);
Bytes Encode(const Program& program);
Bytes Encode(const TensorTable& table);
Bytes Encode(const Commit& commit);
Bytes Encode(const std::vector<Event>& events);
Bytes Encode(const RollUp& rollup);
Bytes Encode(const SegmentIndex& index);
Bytes Encode(const Ledger& ledger);

Result<SegmentInfo> DecodeSegmentInfo(ByteSpan bytes);
Result<Program> DecodeProgram(ByteSpan bytes);
Result<TensorTable> DecodeTensorTable(ByteSpan bytes);
Result<Commit> DecodeCommit(ByteSpan bytes);
// Leaves out events of kinds that this version does not know.
Result<std::vector<Event>> DecodeEvents(ByteSpan bytes);
Result<RollUp> DecodeRollUp(ByteSpan bytes);
Result<SegmentIndex> DecodeIndex(ByteSpan bytes);
Result<Ledger> DecodeLedger(ByteSpan bytes);

}  // namespace steptape
