#include "replayer/analysis/why/row_losses.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "replayer/trace/number_stream.h"

namespace steptape {
namespace {

// Gives the numbers piece by piece, since the scores of a language model may not fit into memory as doubles.
template <typename Take>
bool ReadNumbers(const Tensor& tensor, const Take& take) {
  return tensor.summary() != nullptr && tensor.has_values() && ForEachNumber(tensor, take).ok();
}

// The cross-entropy of each row of scores, which may be logits or log-probabilities. Row i has the label i + shift.
std::optional<LossTerms> CrossEntropies(const Tensor& scores, const std::vector<double>& labels, size_t shift,
                                        size_t per_sample) {
  const auto classes = static_cast<size_t>(scores.shape().back());
  if (scores.row().summary.count != labels.size() * classes) return std::nullopt;
  LossTerms terms;
  std::vector<double> row;
  const bool is_read = ReadNumbers(scores, [&](double score) {
    if (row.push_back(score); row.size() < classes) return;
    const size_t i = terms.losses.size();
    const double label = i % per_sample + shift < per_sample && i + shift < labels.size() ? labels[i + shift] : -1;
    const double highest = std::ranges::max(row);
    double sum = 0;
    for (const double other : row) sum += std::exp(other - highest);
    const bool counts = label >= 0 && label < static_cast<double>(classes);
    terms.losses.push_back(counts ? highest + std::log(sum) - row[static_cast<size_t>(label)] : Summary::kNothing);
    terms.labels.push_back(label);
    row.clear();
  });
  return is_read && terms.losses.size() == labels.size() ? std::optional(std::move(terms)) : std::nullopt;
}

// The same for log-probabilities whose second dimension has the classes, as in segmentation.
std::optional<LossTerms> PickedLogProbabilities(const Tensor& scores, const std::vector<double>& labels) {
  const auto samples = static_cast<size_t>(scores.shape()[0]), classes = static_cast<size_t>(scores.shape()[1]);
  if (samples == 0 || classes == 0 || scores.row().summary.count != labels.size() * classes ||
      labels.size() % samples != 0)
    return std::nullopt;
  const size_t positions = labels.size() / samples;
  LossTerms terms = {std::vector(labels.size(), Summary::kNothing), labels};
  size_t i = 0;
  const bool is_read = ReadNumbers(scores, [&](double score) {
    const size_t term = i / (classes * positions) * positions + i % positions;
    const size_t of_class = i / positions % classes;
    if (term < labels.size() && labels[term] == static_cast<double>(of_class)) terms.losses[term] = -score;
    ++i;
  });
  return is_read ? std::optional(std::move(terms)) : std::nullopt;
}

// Goes back through the arithmetic on single numbers, to the op that made one of many.
const Entry* ReductionBehind(const Entry& loss, const StepView& view) {
  for (const Entry* op = &loss;;) {
    const Entry* largest = nullptr;
    for (const auto& [input, slot] : view.InputsOf(*op)) {
      const Summary* value = input->position < op->position ? view.SummaryOf(*input, slot) : nullptr;
      if (value != nullptr && value->count > 1) return op;
      // A divisor is a count of tokens.
      if (value == nullptr || (largest != nullptr && op->node->Has(Effect::kDivide)) ||
          !IsFloating(view.At(*input, slot).row().dtype))
        continue;
      if (input->node->kind == Kind::kOutput &&
          (largest == nullptr || value->max > view.At(*largest).row().summary.max))
        largest = input;
    }
    if (largest == nullptr) return nullptr;
    op = largest;
  }
}

std::optional<LossTerms> TermsOfReduction(const Entry& op, const StepView& view) {
  std::vector<Tensor> inputs;
  for (const auto& [input, slot] : view.InputsOf(op)) {
    if (view.SummaryOf(*input, slot) != nullptr) inputs.push_back(view.At(*input, slot));
  }
  if (inputs.empty() || (op.node->Has(Effect::kLoss) && inputs.size() < 2)) return std::nullopt;
  if (op.node->Has(Effect::kClassLoss)) {
    const std::optional<std::vector<double>> labels = NumbersOf(inputs[1]);
    if (!labels || labels->empty() || inputs[0].shape().size() < 2) return std::nullopt;
    const bool has_classes_second =
        inputs[0].shape().size() > 2 && ArgumentsOf(view.step(), inputs[0].entry()).starts_with("dim=1,");
    return has_classes_second ? PickedLogProbabilities(inputs[0], *labels)
                              : CrossEntropies(inputs[0], *labels, 0, labels->size());
  }
  std::optional<std::vector<double>> first = NumbersOf(inputs[0]);
  if (!first) return std::nullopt;
  if (op.node->Has(Effect::kLoss)) {  // The squared error ranks the rows as the other distances do.
    const std::optional<std::vector<double>> target = NumbersOf(inputs[1]);
    if (!target || target->size() != first->size()) return std::nullopt;
    const bool of_logits = op.node->type.ends_with("with_logits");
    for (size_t i = 0; i < first->size(); ++i) {
      const double x = (*first)[i], y = (*target)[i];
      (*first)[i] = of_logits ? std::max(x, 0.0) - x * y + std::log1p(std::exp(-std::abs(x))) : (x - y) * (x - y);
    }
  } else if (inputs[0].summary()->mean < 0) {  // Log-likelihoods, which are negated after their mean is taken.
    for (double& term : *first) term = -term;
  }
  return LossTerms{*std::move(first)};
}

// Without the loss's own ops, it tries the model's outputs against its integer arguments, shifted or not.
std::optional<LossTerms> TermsFromScores(const StepView& view, std::span<const Entry* const> call, double loss) {
  const std::span<const Entry> later = view.step().layout->ops().subspan(call.back()->position);
  const auto output =
      std::ranges::find_if(later, [](const Entry& op) { return op.node->Is(TensorRole::kModelOutput); });
  for (uint32_t slot = 0; output != later.end() && slot < output->node->outputs; ++slot) {
    const Tensor scores = view.At(*output, slot);
    if (scores.summary() == nullptr || scores.shape().size() < 2 || scores.summary()->count == 0) continue;
    const uint64_t rows = scores.summary()->count / static_cast<uint64_t>(scores.shape().back());
    for (const Entry* input : call | std::views::reverse) {
      const Tensor candidate = view.At(*input);
      const auto labels = !IsFloating(candidate.row().dtype) && candidate.row().summary.count == rows
                              ? NumbersOf(candidate)
                              : std::nullopt;
      for (size_t shift = 0; labels && shift < std::min<size_t>(2, candidate.shape().size()); ++shift) {
        std::optional<LossTerms> terms =
            CrossEntropies(scores, *labels, shift, static_cast<size_t>(candidate.shape().back()));
        if (terms && std::abs(terms->mean() - loss) <= 0.02 * std::abs(loss)) return terms;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

double LossTerms::mean() const {
  double sum = 0, count = 0;
  for (const double term : losses) {
    sum += std::isnan(term) ? 0 : term;
    count += std::isnan(term) ? 0 : 1;
  }
  return sum / count;
}

std::optional<std::vector<double>> NumbersOf(const Tensor& tensor) {
  constexpr uint64_t kMostNumbers = 1 << 27;
  std::vector<double> numbers;
  if (tensor.row().summary.count > kMostNumbers ||
      !ReadNumbers(tensor, [&](double number) { numbers.push_back(number); }))
    return std::nullopt;
  return numbers;
}

const Entry* WorstLossOf(const StepView& view) {
  std::vector<const Entry*> losses;
  for (const Entry* term : view.has_ops() ? view.graph().differentiated() : std::span<const Entry* const>())
    losses.push_back(&WholeLoss(view.graph(), *term));
  for (const Entry& op : losses.empty() ? view.step().layout->ops() : std::span<const Entry>()) {
    if (op.node->Is(TensorRole::kModelOutput) && !IsSidePass(*op.graph)) losses.push_back(&op);
  }
  std::erase_if(
      losses, [&](const Entry* loss) { return view.SummaryOf(*loss) == nullptr || view.SummaryOf(*loss)->count != 1; });
  return losses.empty()
             ? nullptr
             : *std::ranges::max_element(losses, {}, [&](const Entry* loss) { return view.SummaryOf(*loss)->max; });
}

std::optional<LossTerms> TermsOfWorstLoss(const StepView& view, std::span<const Entry* const> call) {
  const Entry* loss = WorstLossOf(view);
  const Entry* reduction = loss != nullptr && view.has_ops() ? ReductionBehind(*loss, view) : nullptr;
  if (std::optional<LossTerms> terms = reduction != nullptr ? TermsOfReduction(*reduction, view) : std::nullopt)
    return terms;
  const Entry* known = reduction != nullptr ? reduction : loss;
  const std::optional<StepView::Loss> logged = view.loss();
  if (known == nullptr && !logged) return std::nullopt;
  return TermsFromScores(view, call, known != nullptr ? view.At(*known).row().summary.max : logged->value);
}

}  // namespace steptape
