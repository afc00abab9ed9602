#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "replayer/events/logged.h"
#include "replayer/trace/number_stream.h"
#include "tools/convert/export/exporter.h"
#include "tools/convert/formats/event_file.h"

namespace steptape::convert {
namespace {

constexpr size_t kBuckets = 30;

// Of its finite numbers, of which it has some.
Result<Histogram> HistogramOf(const Tensor& tensor) {
  const Summary& s = *tensor.summary();
  const size_t buckets = s.min < s.max ? kBuckets : 1;
  Histogram histogram = {s.min, s.max, static_cast<double>(s.finite()), 0, 0, {}, std::vector<double>(buckets)};
  for (size_t i = 1; i <= buckets; ++i)
    histogram.right_edges.push_back(std::lerp(s.min, s.max, static_cast<double>(i) / static_cast<double>(buckets)));
  const std::span<const double> inner = std::span(histogram.right_edges).first(buckets - 1);
  STEPTAPE_TRY(ForEachNumber(tensor, [&](double x) {
    if (!std::isfinite(x)) return;
    histogram.sum += x;
    histogram.sum_of_squares += x * x;
    ++histogram.counts[std::ranges::upper_bound(inner, x) - inner.begin()];
  }));
  return histogram;
}

// As MindSpore does it: bytes stay, numbers from 0 to 1 fill the range, and all others are stretched to it.
Result<Bytes> PixelsOf(const Tensor& tensor) {
  const Summary& s = *tensor.summary();
  const bool bytes = tensor.row().dtype == DType::kUInt8, unit = s.min >= 0 && s.max <= 1;
  const double low = bytes || unit ? 0 : s.min, factor = bytes ? 1 : unit ? 255 : 255 / (s.max - s.min + 1);
  Bytes pixels;
  STEPTAPE_TRY(ForEachNumber(tensor, [&](double x) {
    const double level = (x - low) * factor;
    pixels.push_back(level > 0 ? static_cast<uint8_t>(std::min(level, 255.0)) : 0);
  }));
  return pixels;
}

class TensorBoardExporter : public Exporter {
 public:
  explicit TensorBoardExporter(ExportJob& job) : job_(job) {}

  // Each rank is a run.
  Status BeginRank(Trace& trace) override {
    const std::optional<SegmentInfo>& info = trace.attempts().front().info;
    const int64_t began = info ? info->started_ns / 1'000'000'000 : 0;
    const std::string folder = job_.report().ranks.size() > 1 ? fmt::format("rank_{}", trace.rank()) : "";
    file_.emplace(job_.output() / folder / fmt::format("events.out.tfevents.{}.steptape", began));
    file_->Write(VersionRecord(static_cast<double>(began)));
    return file_->status();
  }

  Status Add(const Step& step) override {
    step_ = &step;
    if (step.number == kInitialStep) return {};
    for (const auto& [event, tensor] : LoggedEventsOf(step)) {
      if (!tensor && IsLogged(event->kind))
        job_.report().not_recorded.push_back(
            fmt::format("{} in step {}: its tensor is lost", event->name, step.number));
      if (!tensor || !job_.CanRead(*tensor)) continue;
      if (const Status added = AddLogged(*event, *tensor); !added.ok()) job_.LeaveOut(*tensor, added.error().message);
    }
    const auto is_trained = [](const Tensor& any) {
      return any.node().kind == Kind::kParameter || any.node().kind == Kind::kGradient;
    };
    for (const Tensor& tensor : job_.Pick(step, is_trained)) {
      const std::span<const Entry* const> calls = step.layout->Calls(tensor.node().name);
      const bool accumulating = tensor.node().kind == Kind::kGradient && calls.back() != &tensor.entry();
      if (tensor.node().kind != Kind::kLogged && !accumulating) STEPTAPE_TRY(AddStatistics(tensor));
    }
    return file_->status();
  }

  Status EndRank() override { return file_->Close(); }

 private:
  void Write(std::string_view value) {
    file_->Write(SummaryRecord(static_cast<double>(step_->facts.end_ns) / 1e9, step_->number, value));
    ++job_.report().count;
  }

  Status AddLogged(const Event& event, const Tensor& tensor) {
    if (event.kind == EventKind::kImage) return AddImages(tensor);
    if (event.kind == EventKind::kHistogram || tensor.summary()->count != 1) return AddHistogram(tensor.name(), tensor);
    return ForEachNumber(tensor, [&](double number) { Write(ScalarValue(tensor.name(), number)); });
  }

  Status AddHistogram(const std::string& tag, const Tensor& tensor) {
    if (tensor.summary()->finite() == 0) return {};
    STEPTAPE_ASSIGN(const Histogram histogram, HistogramOf(tensor));
    Write(HistogramValue(tag, histogram));
    return {};
  }

  Status AddImages(const Tensor& tensor) {
    std::vector<int64_t> shape(tensor.shape().begin(), tensor.shape().end());
    if (shape.size() < 4) shape.insert(shape.begin(), 4 - shape.size(), 1);
    const int64_t count = shape[0], channels = shape[1], area = shape[2] * shape[3];
    if (shape.size() > 4 || (channels != 1 && channels != 3 && channels != 4)) return Invalid("it is no image");
    STEPTAPE_ASSIGN(const Bytes planes, PixelsOf(tensor));
    for (int64_t n = 0; n < count && area > 0; ++n) {
      Bytes pixels(channels * area);
      for (int64_t i = 0; i < std::ssize(pixels); ++i)
        pixels[i] = planes[(n * channels + i % channels) * area + i / channels];
      const std::string tag = count > 1 ? fmt::format("{}/{}", tensor.name(), n) : tensor.name();
      STEPTAPE_ASSIGN(const std::string value, ImageValue(tag, shape[2], shape[3], channels, pixels));
      Write(value);
    }
    return {};
  }

  Status AddStatistics(const Tensor& tensor) {
    const Summary* s = tensor.summary();
    if (s == nullptr) {
      job_.LeaveOut(tensor, tensor.WhyNotRecorded());
      return {};
    }
    const std::string name = NameWithLaterCall(tensor);
    const auto non_finite = static_cast<double>(s->count - s->finite());
    for (const auto& [statistic, value] :
         {std::pair("min", s->min), {"max", s->max}, {"mean", s->mean}, {"l2", s->l2()}, {"non_finite", non_finite}}) {
      if (!std::isnan(value)) Write(ScalarValue(fmt::format("{}/{}", name, statistic), value));
    }
    return tensor.is_kept() && job_.CanRead(tensor) ? AddHistogram(name, tensor) : Status();
  }

  ExportJob& job_;
  std::optional<OutputFile> file_;
  const Step* step_ = nullptr;
};

}  // namespace

std::unique_ptr<Exporter> MakeTensorBoardExporter(ExportJob& job) { return std::make_unique<TensorBoardExporter>(job); }

}  // namespace steptape::convert
