#include "tools/convert/import/dumped_ops.h"

#include <algorithm>

#include "core/errors.h"
#include "core/hash.h"
#include "core/text.h"
#include "tools/convert/formats/csv.h"
#include "tools/convert/formats/npy.h"

namespace steptape::convert {
namespace {

using Form = DumpName::Form;

// The files whose names were too long, and the names that they should have had.
StringMap<std::string> ReadMapping(const Path& file, ImportJob& job) {
  StringMap<std::string> names;
  std::error_code unreadable;
  if (!std::filesystem::exists(file, unreadable)) return names;
  const Result<Blob> contents = Blob::Read(file);
  const Result<CsvTable> table = contents.ok() ? ParseCsv(contents->text()) : contents.error();
  if (!table.ok()) {
    job.Complain(file, table.error().message);
    return names;
  }
  for (const CsvTable::Row& row : table->rows) {
    if (row.cells.size() < 2) job.Complain(file, fmt::format("line {} is not SHORT NAME,FULL NAME", row.line));
    // It is written without quotes, whatever the name holds.
    std::string full = Join(std::span(row.cells).subspan(1), ",");
    full.erase(full.find_last_not_of(',') + 1);
    names[row.cells[0]] = std::move(full);
  }
  return names;
}

Result<AscendDump> ReadBinary(const Path& file) {
  STEPTAPE_ASSIGN(const Blob contents, Blob::Read(file));
  return ParseAscendDump(contents);
}

Result<std::vector<OverflowReport>> ReadOverflow(const Path& file, Form form) {
  STEPTAPE_ASSIGN(const Blob contents, Blob::Read(file));
  if (form == Form::kOverflowJson) return ParseOverflowJson(contents.text());
  if (form == Form::kNpy) {
    STEPTAPE_ASSIGN(const Array payload, ParseNpy(contents));
    return ParseOverflowPayload(payload.data.bytes);
  }
  STEPTAPE_ASSIGN(const AscendDump dump, ParseAscendDump(contents));
  STEPTAPE_TRY(dump.damage);
  return ParseOverflowPayload(dump.outputs.empty() ? ByteSpan() : dump.outputs[0].array.data.bytes);
}

DumpedOp OpNamed(const DumpName& name, const std::string& graph) {
  const bool scoped = name.form == Form::kRaw;
  return {name.type, name.op, scoped ? name.op : "", graph, name.stream, name.task, name.time_us};
}

class Lister {
 public:
  Lister(const DumpFolder& folder, bool trust_means, ImportJob& job)
      : folder_(folder), trust_means_(trust_means), job_(job), mapping_(ReadMapping(folder.path / kMappingFile, job)) {}

  void AddFile(const Path& file) {
    const std::string stored = file.filename();
    const auto mapped = mapping_.find(stored);
    const std::optional<DumpName> name = ParseDumpName(mapped != mapping_.end() ? mapped->second : stored);
    if (!name) {
      const bool named = !folder_.only.empty() && Lowercase(stored).ends_with(".csv");
      const bool op_attributes = stored.ends_with(".json") && std::ranges::count(stored, '.') > 1;
      if (stored == kMappingFile || op_attributes) return;
      if (stored == kStatisticsFile || named) return AddStatistics(file, nullptr);
      if (NumberAfter("", file.stem().native())) return job_.Lose(file, "mapping.csv does not have its full name");
      return job_.Complain(file, "its name is not that of a dump's file");
    }
    if (name->is_overflow()) return AddOverflow(file, *name);
    if (name->form == Form::kStatistics) return AddStatistics(file, &*name);
    if (name->form == Form::kBinary) return AddBinary(file, *name);
    tensors_.push_back({file, *name});
  }

  DumpedFolder Finish() && {
    // With saved_data "full" the values say all that the statistics do.
    std::set<std::tuple<std::string, bool, uint32_t>> with_values;
    std::set<std::string> binary;
    for (const DumpedTensor& each : tensors_) with_values.emplace(each.name.op, each.name.is_input, each.name.slot);
    for (const DumpedOp& op : listed_.ops) binary.insert(op.name);
    for (DumpedTensor& each : stated_) {
      if (!with_values.contains({each.name.op, each.name.is_input, each.name.slot}) && !binary.contains(each.name.op))
        tensors_.push_back(std::move(each));
    }
    GroupIntoOps();
    std::ranges::stable_sort(listed_.ops, {}, &DumpedOp::time_us);
    StringMap<uint32_t> calls;
    for (DumpedOp& op : listed_.ops) {
      op.call = calls[op.name]++;
      NoteTime(op.time_us);
    }
    return std::move(listed_);
  }

 private:
  void NoteTime(int64_t time_us) {
    if (time_us > 0 && (listed_.first_us == 0 || time_us < listed_.first_us)) listed_.first_us = time_us;
    listed_.last_us = std::max(listed_.last_us, time_us);
  }

  // A slot that an op has already begins its next call.
  void GroupIntoOps() {
    std::ranges::stable_sort(tensors_, {}, [](const DumpedTensor& each) { return each.name.time_us; });
    StringMap<size_t> latest;
    for (DumpedTensor& tensor : tensors_) {
      const auto slots = tensor.name.is_input ? &DumpedOp::inputs : &DumpedOp::outputs;
      const auto [known, added] = latest.try_emplace(tensor.name.op);
      if (added || (listed_.ops[known->second].*slots).contains(tensor.name.slot)) {
        known->second = listed_.ops.size();
        listed_.ops.push_back(OpNamed(tensor.name, folder_.graph));
      }
      NoteTime(tensor.name.time_us);
      (listed_.ops[known->second].*slots).emplace(tensor.name.slot, std::move(tensor));
    }
  }

  void AddBinary(const Path& file, DumpName name) {
    DumpedOp& op = listed_.ops.emplace_back(OpNamed(name, folder_.graph));
    const Result<AscendDump> dump = ReadBinary(file);
    const Status damage = dump.ok() ? dump->damage : dump.error();
    if (!damage.ok()) job_.Lose(file, damage.error().message);
    if (!dump.ok()) {
      op.damage = Array::Damaged(dump.error()).skipped;
      return;
    }
    op.exact_name = dump->op_name;
    for (const bool is_input : {true, false}) {
      name.is_input = is_input;
      const size_t count = std::min<size_t>((is_input ? dump->inputs : dump->outputs).size(), kMostSlots);
      for (name.slot = 0; name.slot < count; ++name.slot)
        (is_input ? op.inputs : op.outputs).emplace(name.slot, DumpedTensor{file, name});
    }
  }

  // `of_op` is set for the file of one op.
  void AddStatistics(const Path& file, const DumpName* of_op) {
    const Result<Blob> contents = Blob::Read(file);
    Result<Statistics> parsed = contents.ok() ? ParseStatistics(contents->text(), trust_means_) : contents.error();
    if (!parsed.ok()) return job_.Lose(file, parsed.error().message);
    if (!parsed->damage.ok()) job_.Lose(file, parsed->damage.error().message);
    for (StatedTensor& stated : parsed->tensors) {
      DumpName& name = stated.name;
      if (of_op != nullptr) {
        std::tie(name.type, name.op, name.stream, name.task, name.time_us) =
            std::tie(of_op->type, of_op->op, of_op->stream, of_op->task, of_op->time_us);
      }
      if (name.op.empty()) return job_.Lose(file, "it has a row without an Op Name");
      stated_.push_back({file, name, stated});
    }
  }

  // A record says which op it means. If none has its status set, the file's name does.
  void AddOverflow(const Path& file, const DumpName& name) {
    const Result<std::vector<OverflowReport>> read = ReadOverflow(file, name.form);
    if (!read.ok()) job_.Complain(file, read.error().message);
    for (const OverflowReport& report :
         read.ok() && !read->empty() ? *read : std::vector{OverflowReport{name.stream, name.task}}) {
      if (std::ranges::count(listed_.overflows, report) == 0) listed_.overflows.push_back(report);
    }
    NoteTime(name.time_us);
  }

  const DumpFolder& folder_;
  bool trust_means_;
  ImportJob& job_;
  StringMap<std::string> mapping_;
  std::vector<DumpedTensor> tensors_;
  std::vector<DumpedTensor> stated_;
  DumpedFolder listed_;
};

// MindSpore widens bfloat16 to float32 for NumPy's sake.
Array Narrowed(Array array) {
  const size_t count = array.data.bytes.size() / 4;
  Bytes halves(2 * count);
  for (size_t i = 0; i < count; ++i) {
    if (NumberAt<uint16_t>(array.data.bytes, 4 * i) != 0) return array;
    std::copy_n(&array.data.bytes[4 * i + 2], 2, &halves[2 * i]);
  }
  array.dtype = DType::kBFloat16;
  array.data = Blob::Own(std::move(halves));
  return array;
}

Result<AscendDump::Operand> ReadAsStored(const DumpedTensor& tensor) {
  const DumpName& name = tensor.name;
  if (name.form == Form::kBinary) {
    STEPTAPE_ASSIGN(AscendDump dump, ReadBinary(tensor.file));
    std::vector<AscendDump::Operand>& operands = name.is_input ? dump.inputs : dump.outputs;
    if (name.slot >= operands.size()) return Invalid("it changed while it was read");
    return std::move(operands[name.slot]);
  }
  STEPTAPE_ASSIGN(const Blob contents, Blob::Read(tensor.file));
  if (name.form == Form::kRaw && name.dtype == DType::kUnknown) return Invalid("its name has no known dtype");
  STEPTAPE_ASSIGN(Array array,
                  name.form == Form::kRaw ? Array::Make(name.dtype, name.shape, contents) : ParseNpy(contents));
  if (name.dtype == DType::kBFloat16 && array.dtype == DType::kFloat32) array = Narrowed(std::move(array));
  return AscendDump::Operand{std::move(array), {.format = name.format}};
}

}  // namespace

DumpedFolder ListOps(const DumpFolder& folder, bool trust_means, ImportJob& job) {
  Lister lister(folder, trust_means, job);
  for (const Path& file : folder.only.empty() ? FilesIn(folder.path) : folder.only) {
    lister.AddFile(file);
    job.Advance();
  }
  return std::move(lister).Finish();
}

Array ReadTensor(const DumpedTensor& tensor, const std::vector<int64_t>* host_shape, ImportJob& job) {
  Result<AscendDump::Operand> read = ReadAsStored(tensor);
  if (!read.ok()) {
    job.Lose(tensor.file, read.error().message);
    return Array::Damaged(read.error());
  }
  auto& [array, layout] = *read;
  if (!array.skipped.empty() || !IsBlocked(layout.format)) return std::move(array);
  if (!layout.host_shape && host_shape != nullptr) layout.host_shape = *host_shape;
  Result<Array> host = ToHostLayout(array, layout);
  if (host.ok()) return *std::move(host);
  job.Note("layout", fmt::format("{} stays in the device's layout {}, with its padding: {}.", tensor.file.native(),
                                 ValidUtf8(layout.format), host.error().message));
  return std::move(array);
}

}  // namespace steptape::convert
