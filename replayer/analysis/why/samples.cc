#include "replayer/analysis/why/samples.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "replayer/analysis/findings/history.h"
#include "replayer/analysis/why/row_losses.h"

namespace steptape {
namespace {

constexpr size_t kMostTokens = 64;
constexpr size_t kMostSamplesInSentence = 8;
constexpr size_t kMostTokensInSentence = 3;
constexpr std::string_view kHowToGetSamples =
    " To name the samples, keep values, or record with rerunnable and run why --recompute.";

// The arguments of the last call of a model that began before a position.
std::vector<const Entry*> CallBefore(uint32_t position, const StepView& view) {
  std::vector<const Entry*> call;
  for (const Entry& entry : view.step().layout->ops()) {
    if (!entry.node->Is(TensorRole::kBatch) || entry.node->outputs == 0) continue;
    const bool continues = !call.empty() && call.back()->position + 1 == entry.position;
    if (!continues && entry.position > position) break;
    if (!continues) call.clear();
    call.push_back(&entry);
  }
  return call;
}

// The first dimension of a model's first argument counts the samples, and the second may count their tokens.
struct BatchShape {
  size_t samples = 0;
  size_t tokens = 0;
};

BatchShape ShapeOf(std::span<const Entry* const> call, const StepView& view) {
  const auto first = std::ranges::find_if(call, [&](const Entry* input) { return !view.At(*input).shape().empty(); });
  if (first == call.end()) return {};
  const Tensor input = view.At(**first);
  const Span<int64_t> shape = input.shape();
  const bool is_sequence = shape.size() == (IsFloating(input.row().dtype) ? 3 : 2);
  return {static_cast<size_t>(shape[0]), is_sequence ? static_cast<size_t>(shape[1]) : 0};
}

// Those whose excess is a fair part of the worst one's, worst first.
std::vector<int64_t> Worst(const std::vector<double>& excess, double least_share) {
  std::vector<int64_t> order(excess.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](int64_t i) { return !(excess[i] > 0); });
  std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return excess[i]; });
  std::erase_if(
      order, [&, worst = order.empty() ? 0 : excess[order[0]]](int64_t i) { return excess[i] < least_share * worst; });
  return order;
}

void Describe(std::span<const Entry* const> call, const BatchShape& batch, Explanation& found) {
  const std::span<const int64_t> named =
      std::span(found.samples).first(std::min(kMostSamplesInSentence, found.samples.size()));
  if (named.empty()) return;
  const std::string input = call[0]->node->name + (call[0]->call > 0 ? fmt::format(" (call {})", call[0]->call) : "");
  found.message += found.samples.size() == batch.samples && batch.samples > 1
                       ? fmt::format(" All {} rows of {} carry it.", batch.samples, input)
                       : fmt::format(" Of the {} rows of {}, it is in {} {}{}.", batch.samples, input,
                                     named.size() > 1 ? "rows" : "row", fmt::join(named, ", "),
                                     named.size() < found.samples.size()
                                         ? fmt::format(" and {} more", found.samples.size() - named.size())
                                         : "");
  std::vector<std::string> tokens;
  for (const BlamedToken& token : std::span(found.tokens).first(std::min(kMostTokensInSentence, found.tokens.size()))) {
    tokens.push_back(fmt::format("row {} at position {}{}{}", token.sample, token.position,
                                 token.label ? fmt::format(", with label {}", *token.label) : "",
                                 token.loss ? fmt::format(" and loss {:.3g}", *token.loss) : ""));
  }
  if (!tokens.empty())
    found.message +=
        fmt::format(" The {} tokens: {}.", found.tokens[0].loss ? "worst" : "first", fmt::join(tokens, "; "));
}

// A row's excess is what its terms add above the usual loss.
void BlameTerms(const LossTerms& terms, double usual_share, const BatchShape& batch, Explanation& found) {
  const size_t per_sample = terms.losses.size() / batch.samples;
  const double usual = usual_share * terms.mean();
  std::vector<double> of_terms(terms.losses.size()), of_rows(batch.samples);
  for (size_t i = 0; i < of_terms.size(); ++i) {
    of_terms[i] = std::isnan(terms.losses[i]) ? 0 : terms.losses[i] - usual;
    of_rows[i / per_sample] += of_terms[i];
  }
  found.samples = Worst(of_rows, 0.1);
  // The last few may only be hard samples, once the others explain nine tenths of the rise.
  double unexplained = 0.9 * std::accumulate(of_rows.begin(), of_rows.end(), 0.0);
  std::erase_if(found.samples, [&, worst = std::ranges::max(of_rows)](int64_t row) {
    return std::exchange(unexplained, unexplained - of_rows[row]) <= 0 && of_rows[row] < worst / 3;
  });
  if (batch.tokens == 0 || per_sample > batch.tokens || per_sample < 2) return;
  for (const int64_t i : Worst(of_terms, 0.25)) {
    const auto sample = i / static_cast<int64_t>(per_sample), position = i % static_cast<int64_t>(per_sample);
    if (found.tokens.size() == kMostTokens || std::ranges::count(found.samples, sample) == 0) continue;
    found.tokens.push_back({sample, position,
                            terms.labels.empty() ? std::nullopt : std::optional(static_cast<int64_t>(terms.labels[i])),
                            terms.losses[i]});
  }
}

// How a tensor's numbers belong to the samples and their tokens, if its shape shows that.
std::optional<BatchShape> LayoutOf(const Tensor& tensor, const BatchShape& batch) {
  const Span<int64_t> shape = tensor.shape();
  if (shape.empty() || batch.samples == 0 || tensor.row().summary.count == 0) return std::nullopt;
  const auto first = static_cast<size_t>(shape[0]), second = shape.size() > 1 ? static_cast<size_t>(shape[1]) : 0;
  // A loss may leave out the last token.
  const auto is_tokens = [&](size_t size) { return size > 1 && (size == batch.tokens || size + 1 == batch.tokens); };
  if (first == batch.samples) return BatchShape{first, is_tokens(second) ? second : 0};
  if (first % batch.samples != 0) return std::nullopt;
  if (is_tokens(first / batch.samples)) return BatchShape{batch.samples, first / batch.samples};
  return shape.size() == 3 && is_tokens(second) ? std::optional(BatchShape{batch.samples, 0})
                                                : std::nullopt;  // Attention heads.
}

bool DependsOnBatch(const Entry& op, const StepView& view) {
  std::vector<bool> needed(view.step().layout->all().size());
  needed[op.position] = true;
  for (const Entry& entry : view.step().layout->ops().first(op.position + 1) | std::views::reverse) {
    if (!needed[entry.position]) continue;
    if (entry.node->kind == Kind::kInput) return true;
    for (const auto& [input, slot] : view.InputsOf(entry)) needed[input->position] = true;
  }
  return false;
}

void BlameNonFinite(const std::vector<double>& numbers, const Summary& summary, const BatchShape& layout,
                    Explanation& found) {
  const size_t tokens = std::max<size_t>(layout.tokens, 1), per_token = numbers.size() / layout.samples / tokens;
  std::vector<double> counts(layout.samples);
  for (size_t i = 0, last_token = SIZE_MAX; i < numbers.size(); ++i) {
    if (summary.nan > 0 ? !std::isnan(numbers[i]) : std::isfinite(numbers[i]))
      continue;  // An Inf beside a NaN may be a mask.
    const size_t token = i / per_token;
    ++counts[token / tokens];
    if (layout.tokens > 0 && std::exchange(last_token, token) != token && found.tokens.size() < kMostTokens)
      found.tokens.push_back({static_cast<int64_t>(token / tokens), static_cast<int64_t>(token % tokens)});
  }
  found.samples = Worst(counts, 0);
}

}  // namespace

const Entry* BatchOfWorstLoss(const StepView& view) {
  const Entry* loss = WorstLossOf(view);
  const std::vector<const Entry*> call =
      loss != nullptr ? CallBefore(loss->position, view) : std::vector<const Entry*>();
  return !call.empty() ? call[0] : !view.batch().empty() ? view.batch()[0] : nullptr;
}

void FindSamplesOfSpike(const StepView& view, double usual_share, const Tensor* moved_input, Explanation& found) {
  const Entry* first = BatchOfWorstLoss(view);
  if (first == nullptr) return;
  const std::vector<const Entry*> call = CallBefore(first->position, view);
  const BatchShape batch = ShapeOf(call, view);
  if (batch.samples == 0) return;
  const std::optional<BatchShape> layout = moved_input != nullptr ? LayoutOf(*moved_input, batch) : std::nullopt;
  // Where an input has moved, its own rows tell more: batch norm spreads one bad row over all the losses.
  if (const std::optional<std::vector<double>> numbers = layout ? NumbersOf(*moved_input) : std::nullopt) {
    std::vector<double> squares(batch.samples);
    for (size_t i = 0; i < numbers->size(); ++i)
      squares[i / (numbers->size() / batch.samples)] += (*numbers)[i] * (*numbers)[i];
    // A row stands out if it is ten times the size of a usual one. If most rows do, the smallest is the usual one.
    const double least = std::ranges::min(squares), middle = MedianOf(squares);
    const bool are_all_alike = std::ranges::max(squares) < 100 * middle && middle < 100 * least;
    for (double& sum : squares) sum = are_all_alike ? 0 : sum - 10 * (middle < 100 * least ? middle : least);
    found.samples = Worst(squares, 1e-3);
  }
  const std::optional<LossTerms> terms = found.samples.empty() ? TermsOfWorstLoss(view, call) : std::nullopt;
  if (terms && !terms->losses.empty() && terms->losses.size() % batch.samples == 0)
    BlameTerms(*terms, usual_share, batch, found);
  if (!terms && found.samples.empty()) found.message += kHowToGetSamples;
  Describe(call, batch, found);
}

void FindSamplesOfNonFinite(Trace& trace, Explanation& found) {
  constexpr size_t kMostLinksTried = 8;  // From the origin on, while the value has not spread far.
  const Place& origin = found.chain.back().place;
  StepView view;
  bool lacks_values = false;
  for (const Link& link : found.chain | std::views::reverse | std::views::take(kMostLinksTried)) {
    const std::optional<OwnedTensor> own =
        link.place.step == origin.step && link.place.rank == origin.rank ? trace.LoadTensor(link.place) : std::nullopt;
    if (!own || (link.kind != Kind::kOutput && link.kind != Kind::kInput) || own->tensor.summary() == nullptr) break;
    view.Show(own->step);
    const std::vector<const Entry*> call = CallBefore(view.ForwardOf(own->tensor.entry()).position, view);
    const BatchShape batch = ShapeOf(call, view);
    const std::optional<BatchShape> layout = LayoutOf(own->tensor, batch);
    if (!layout || !DependsOnBatch(own->tensor.entry(), view)) break;
    const std::optional<std::vector<double>> numbers = NumbersOf(own->tensor);
    lacks_values = !numbers;
    if (lacks_values) continue;
    BlameNonFinite(*numbers, *own->tensor.summary(), *layout, found);
    return Describe(call, batch, found);
  }
  if (lacks_values) found.message += kHowToGetSamples;
}

}  // namespace steptape
