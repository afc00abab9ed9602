#include "replayer/debugger/transcript.h"

#include <fmt/format.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/clause.h"
#include "core/errors.h"
#include "core/hash.h"
#include "core/summary/summary.h"
#include "core/text.h"

namespace steptape {
namespace {

using google::protobuf::Message;

// Protobuf's text format, which escapes all but ASCII.
std::string FieldsOf(const Message& message) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetHideUnknownFields(true);
  std::string text;
  printer.PrintToString(message, &text);
  return std::string(Trim(text));
}

std::string WithContentAbridged(debugger::TensorProto tensor) {
  constexpr size_t kShown = 8;
  const std::string content = std::move(*tensor.mutable_tensor_content());
  tensor.clear_tensor_content();
  const auto dtype = static_cast<DType>(tensor.data_type());
  const size_t count = content.size() / ElementSize(dtype);
  std::vector<double> numbers(std::min(count, kShown));
  ToDoubles(dtype, BytesOfText(content).data(), numbers.size(), numbers.data());
  std::vector<std::string> shown;
  shown.reserve(kShown + 1);
  for (const double number : numbers) shown.push_back(std::isnan(number) ? "nan" : fmt::format("{:.6g}", number));
  if (count > kShown) shown.emplace_back("...");
  return fmt::format("{} tensor_content {{ bytes: {} xxh3: {:016x} numbers: [{}] }}", FieldsOf(tensor), content.size(),
                     Checksum(BytesOfText(content)), Join(shown, ", "));
}

class ObservedConnection final : public Connection {
 public:
  ObservedConnection(Transcript& transcript, std::unique_ptr<Connection> inner)
      : transcript_(transcript), inner_(std::move(inner)) {}

  Result<debugger::EventReply> SendMetadata(const debugger::Metadata& metadata) override {
    Sent(kMetadataCall, FieldsOf(metadata));
    Result<debugger::EventReply> reply = inner_->SendMetadata(metadata);
    STEPTAPE_TRY(Received(kMetadataCall, reply.ok() ? Status() : reply.error(), reply.ok() ? FieldsOf(*reply) : ""));
    return reply;
  }

  Status SendGraphs(const std::vector<std::string>& graphs) override {
    const std::string_view call = GraphCall(graphs.size());
    for (const std::string& serialized : graphs) {
      debugger::GraphProto graph, parts;
      graph.ParseFromString(serialized);
      parts.mutable_node()->Swap(graph.mutable_node());
      parts.mutable_parameters()->Swap(graph.mutable_parameters());
      parts.mutable_const_vals()->Swap(graph.mutable_const_vals());
      Sent(call, FieldsOf(graph));
      for (const auto& node : parts.node()) Sent(call, fmt::format("node {{ {} }}", FieldsOf(node)));
      for (const auto& each : parts.parameters()) Sent(call, fmt::format("parameters {{ {} }}", FieldsOf(each)));
      for (const auto& each : parts.const_vals()) Sent(call, fmt::format("const_vals {{ {} }}", FieldsOf(each)));
    }
    return Received(call, inner_->SendGraphs(graphs));
  }

  Status Send(Upload upload, const Producer& produce) override {
    const Status status = inner_->Send(upload, [&](const Writer& write) {
      produce([&](const Message& message) {
        const auto* tensor = dynamic_cast<const debugger::TensorProto*>(&message);
        const bool has_content = tensor != nullptr && tensor->has_tensor_content();
        Sent(CallOf(upload), has_content ? WithContentAbridged(*tensor) : FieldsOf(message));
        write(message);
      });
    });
    return Received(CallOf(upload), status);
  }

  Status Announce(const debugger::Metadata& position, bool is_jump) override {
    Sent(kWaitCall, FieldsOf(position));
    STEPTAPE_TRY(transcript_.Flush());
    return inner_->Announce(position, is_jump);
  }

  Result<Instruction> Await() override {
    Result<Instruction> instruction = inner_->Await();
    if (!instruction.ok()) return Received(kWaitCall, instruction.error()).error();
    if (const auto* reply = std::get_if<debugger::EventReply>(&*instruction))
      STEPTAPE_TRY(Received(kWaitCall, {}, FieldsOf(*reply)));
    return instruction;
  }

  Status NoteTyped(std::string_view line) override {
    transcript_.Add("* " + Printable(line));
    return transcript_.Flush();
  }

  void Settle() override { inner_->Settle(); }
  // They are left out, because how many there are depends on the clock.
  void StartHeartbeats(std::chrono::seconds period, const std::function<bool()>& wanted) override {
    inner_->StartHeartbeats(period, wanted);
  }

 private:
  void Sent(std::string_view call, std::string_view fields) {
    transcript_.Add(fmt::format("> {} {}", call, fields.empty() ? "{}" : fields));
  }

  // An error's message stays out, since it holds an address.
  Status Received(std::string_view call, Status status, std::string_view fields = "") {
    if (fields.empty()) fields = kEmptyReply;
    if (!status.ok()) fields = status.error().code == ErrorCode::kUnavailable ? kLostReply : kRefusedReply;
    transcript_.Add(fmt::format("< {} {}", call, fields));
    STEPTAPE_TRY(transcript_.Flush());
    return status;
  }

  Transcript& transcript_;
  const std::unique_ptr<Connection> inner_;
};

// The part of a long line that lies around `column`.
std::string Excerpt(std::string_view line, size_t column) {
  constexpr size_t kWidth = 240;
  const size_t first = column > kWidth * 3 / 4 ? std::min(column - kWidth / 2, line.size()) : 0;
  return fmt::format("{}{}{}", first > 0 ? "..." : "", line.substr(first, kWidth),
                     line.size() - first > kWidth ? "..." : "");
}

}  // namespace

Result<std::unique_ptr<Transcript>> Transcript::Open(const std::string& output, const std::string& expected) {
  auto transcript = std::make_unique<Transcript>();
  transcript->output_path_ = output;
  transcript->expected_path_ = expected;
  if (!expected.empty()) {
    STEPTAPE_TRY(ForEachLine(expected, kLargestTranscript, [&](std::string_view line, size_t number) -> Status {
      if (line.find_first_of("<>*") != 0)
        return Invalid("this is no line of a transcript, which starts with >, < or *");
      transcript->expected_.push_back({number, std::string(line)});
      return {};
    }));
    if (transcript->expected_.empty()) return Invalid("'{}' holds no messages. Write it with --transcript", expected);
  }
  if (!output.empty()) {
    transcript->output_.open(output, std::ios::app);  // An earlier one stays until there is something to write.
    STEPTAPE_TRY(transcript->Flush());
  }
  return transcript;
}

std::unique_ptr<Connection> Transcript::Observe(std::unique_ptr<Connection> connection) {
  if (output_path_.empty() && expected_path_.empty()) return connection;
  return std::make_unique<ObservedConnection>(*this, std::move(connection));
}

void Transcript::Add(const std::string& line) {
  if (output_.is_open() && !std::exchange(began_, true)) {
    output_ = std::ofstream(output_path_, std::ios::binary);
    output_ << "# Steptape transcript: > to the debugger, < from it, * typed at the prompt.\n";
  }
  if (output_.is_open()) output_ << line << '\n';
  if (expected_path_.empty() || difference_) return;
  if (lines_matched_ < expected_.size() && expected_[lines_matched_].line == line) {
    ++lines_matched_;
  } else {
    NoteDifference(line);
  }
}

void Transcript::NoteDifference(std::string_view actual) {
  const bool beyond = lines_matched_ == expected_.size();
  const Expected wanted = beyond ? Expected{expected_.back().number + 1, "(the end)"} : expected_[lines_matched_];
  const size_t column = std::ranges::mismatch(wanted.line, actual).in1 - wanted.line.begin();
  difference_ =
      fmt::format("The conversation differs from {}:{}, at column {}.\n  expected: {}\n  actual:   {}", expected_path_,
                  wanted.number, column + 1, Excerpt(wanted.line, column), Excerpt(actual, column));
}

Status Transcript::Flush() {
  if (!output_path_.empty() && !output_.flush())
    return MakeError(ErrorCode::kIo, "cannot write '{}': {}", output_path_, std::strerror(errno));
  if (difference_) return Error{ErrorCode::kDamaged, *difference_};
  return {};
}

Status Transcript::Close() {
  if (!difference_ && lines_matched_ < expected_.size()) NoteDifference("(the end)");
  Status flushed = Flush();
  return flushed.ok() || flushed.error().code == ErrorCode::kIo ? flushed : Status();
}

}  // namespace steptape
