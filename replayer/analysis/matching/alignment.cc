#include "replayer/analysis/matching/alignment.h"

#include <algorithm>
#include <unordered_set>

#include "replayer/analysis/matching/in_order.h"
#include "replayer/analysis/matching/kinship.h"

namespace steptape {
namespace {

// How many more ops than the difference in their lengths one step may be ahead of the other.
constexpr int64_t kSlack = 256;
constexpr int64_t kMostCells = 200'000'000;

// An op, as numbers that are quick to compare.
struct Token {
  const Entry* entry;
  uint64_t name, type, source, results;
  uint64_t form;  // What must be equal.
  bool repeats;   // It gave what an earlier op of its step did, as a copy does.
};

// The parameter whose gradient or optimizer state this is, or whose gradient this op accumulates, if the step has it.
const Entry* ParameterOwning(const Layout& layout, const Entry& entry) {
  return entry.node->Is(TensorRole::kSnapshot) || entry.node->Is(TensorRole::kLaterWrite) ? nullptr
                                                                                          : layout.OwnerOf(entry);
}

// Gradients arrive in an order that depends on how the model is run, so that counts only where names say nothing.
bool IsOrdered(const Entry& entry, const Layout& own, const Layout& other) {
  const Node& node = *entry.node;
  if (IsHeld(node.kind) || node.kind == Kind::kLogged || ParameterOwning(own, entry) != nullptr) return false;
  return node.kind != Kind::kGradient || other.Calls(node.name).empty();
}

std::vector<Token> TokensOf(const Step& step, const Layout& other) {
  const auto digest = [](const std::string& text) { return Hasher()(text); };
  std::vector<Token> tokens;
  std::unordered_set<uint64_t> earlier;
  for (const Entry& entry : step.layout->ops()) {
    if (!IsOrdered(entry, *step.layout, other)) continue;
    const Node& node = *entry.node;
    uint64_t results = 0;
    for (uint32_t slot = 0; slot < node.outputs; ++slot) {
      const Summary& summary = step.tensors.rows[entry.first_row + slot].summary;
      results = results * 31 + summary.fingerprint + summary.count;
    }
    tokens.push_back(
        {&entry, digest(node.name), digest(node.type), digest(node.source), results,
         uint64_t{node.outputs} << 16 | static_cast<uint64_t>(node.kind) << 8 | static_cast<uint64_t>(node.phase),
         !earlier.insert(results).second && node.kind == Kind::kOutput});
  }
  return tokens;
}

// 0 if they cannot be the same op. An inserted op shifts names, so those count for less than lines and results.
int Likeness(const Token& a, const Token& b) {
  if (a.form != b.form || (a.type != b.type && a.name != b.name)) return 0;
  if (a.results != b.results && a.repeats != b.repeats) return 1;
  return 2 + (a.type == b.type ? 2 : 0) + (a.name == b.name ? 2 : 0) + (a.source == b.source ? 3 : 0) +
         (a.results == b.results ? 12 : 0);
}

}  // namespace

Alignment::Alignment(const Step& a, const Step& b, bool by_name)
    : a_(a.layout), b_(b.layout), in_b_(a_->entries().size()), in_a_(b_->entries().size()), by_name_(by_name) {
  by_name ? PairByName(/*ops=*/true) : PairOps(a, b);
  PairByName(/*ops=*/false);
  PairRenamed(a, b);
  PairOwned();
}

void Alignment::Pair(const Entry& a, const Entry& b) {
  in_b_[a.position] = &b;
  in_a_[b.position] = &a;
}

void Alignment::PairOps(const Step& a, const Step& b) {
  if (IsCompiled(*a_) != IsCompiled(*b_)) return PairModules();
  const std::vector<Token> ours = TokensOf(a, *b_), theirs = TokensOf(b, *a_);
  const auto identity = [](const Token& token) { return std::tie(token.name, token.type, token.source, token.form); };
  certain_ = std::ranges::equal(ours, theirs, {}, identity, identity);
  const int64_t longer_by = std::ssize(theirs) - std::ssize(ours), width = std::abs(longer_by) + 2 * kSlack + 1;
  if (certain_ || width * std::ssize(ours) > kMostCells) return PairByName(/*ops=*/true);
  AlignInOrder(
      std::ssize(ours), std::ssize(theirs), std::min<int64_t>(longer_by, 0) - kSlack, width,
      [&](int64_t i, int64_t j) { return Likeness(ours[i], theirs[j]); },
      [&](int64_t i, int64_t j) { Pair(*ours[i].entry, *theirs[j].entry); });
}

void Alignment::PairModules() {
  by_modules_ = true;
  for (const Entry& entry : a_->ops()) {
    if (entry.node->Has(Effect::kModule) || entry.node->Is(TensorRole::kBatch)) PairWithNamed(entry, entry.node->name);
  }
}

void Alignment::PairWithNamed(const Entry& entry, std::string_view name) {
  const std::span<const Entry* const> calls = b_->Calls(name);
  const bool only_last = IsHeld(entry.node->kind) || (by_name_ && entry.node->kind == Kind::kGradient);
  if (calls.empty() || (only_last && &entry != a_->Calls(entry.node->name).back())) return;
  const Entry* other = only_last ? calls.back() : entry.call < calls.size() ? calls[entry.call] : nullptr;
  if (other != nullptr && InA(*other) == nullptr && other->node->kind == entry.node->kind &&
      other->node->outputs == entry.node->outputs)
    Pair(entry, *other);
}

void Alignment::PairByName(bool ops) {
  for (const Entry& entry : a_->entries()) {
    if (entry.node->kind != Kind::kBefore && IsOrdered(entry, *a_, *b_) == ops &&
        ParameterOwning(*a_, entry) == nullptr)
      PairWithNamed(entry, entry.node->name);
  }
}

void Alignment::PairOwned() {
  for (const Entry& entry : a_->entries()) {
    const Entry* ours = ParameterOwning(*a_, entry);
    if (ours == nullptr) continue;
    const Entry* theirs = InB(*ours);
    const std::string& name = entry.node->name;
    PairWithNamed(entry, theirs != nullptr ? theirs->node->name + name.substr(ours->node->name.size()) : name);
  }
}

void Alignment::PairRenamed(const Step& a, const Step& b) {
  const auto held_of = [](const Step& step) {
    std::vector<Tensor> tensors;
    for (const Entry& entry : step.layout->held()) {
      if (entry.node->kind != Kind::kBefore && ParameterOwning(*step.layout, entry) == nullptr)
        tensors.emplace_back(step, entry, 0);
    }
    return tensors;
  };
  const auto alike = [](const Tensor& x, const Tensor& y) {
    return x.node().kind == y.node().kind && x.node().phase == y.node().phase &&
           std::ranges::equal(x.shape(), y.shape());
  };
  const std::vector<Tensor> ours = held_of(a), theirs = held_of(b);
  const auto is_paired = [&](const Tensor& x) { return InB(x.entry()) != nullptr; };
  if (std::ranges::all_of(ours, is_paired)) return;
  // A module that is inserted into a list takes the name of the next.
  const bool all_in_order = std::ranges::equal(ours, theirs, alike);
  auto next = theirs.begin();
  for (const Tensor& x : ours) {
    if (!all_in_order && is_paired(x)) continue;
    const auto found = all_in_order ? next : std::find_if(next, theirs.end(), [&](const Tensor& y) {
      return InA(y.entry()) == nullptr && alike(x, y);
    });
    if (found == theirs.end()) continue;
    Pair(x.entry(), found->entry());
    next = found + 1;
  }
}

}  // namespace steptape
