#include "replayer/analysis/judging/profile.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/magnitude.h"
#include "core/median.h"

namespace steptape {
namespace {

constexpr double kFloat64Floor = 1e-12;
// A layer whose values are unrelated to the right ones leaves at least this error in the next.
constexpr double kAfterAGuess = 0.01;
// How many later pairs vote on whether an error goes on. Some lie on other branches, as keys do beside queries.
constexpr size_t kWitnesses = 7;

double JudgedError(const ProfileRow& row) { return row.float64_error.value_or(row.error); }

// The error that shows a later layer to be affected by this one. Later layers dilute a jump, so they need only exceed
// the usual error of the last few by its cube root.
double RisenAfter(const ProfileRow& row, std::span<const ProfileRow> earlier, double rounding) {
  std::vector<double> recent = {rounding};
  for (const ProfileRow& other : earlier.last(std::min(earlier.size(), 2 * kWitnesses))) {
    if (other.float64_error.has_value() == row.float64_error.has_value())
      recent.push_back(std::max(JudgedError(other), rounding));
  }
  const double risen = MedianOf(recent) * std::cbrt(std::min(JudgedError(row), 2.0) / row.before);
  return row.pair.is_guess() ? std::max(risen, kAfterAGuess) : risen;
}

// Whether the layers after the first of `rows` show its error too, by exceeding `risen`. `is_kin` says that it pairs
// two modules of one name or class.
bool GoesOn(std::span<const ProfileRow> rows, double risen, bool is_kin, bool after_results) {
  const ProfileRow& row = rows.front();
  std::vector<double> witnesses;
  std::optional<bool> results_rose;
  if (row.pair.by_role) return true;
  double previous = JudgedError(row);
  for (const ProfileRow& later : rows.subspan(1)) {
    if (later.pair.is_guess() || later.float64_error.has_value() != row.float64_error.has_value()) continue;
    const double error = JudgedError(later);
    if (later.pair.by_role) results_rose = results_rose.value_or(false) || error > risen;
    // A module that only hands a tensor on repeats its error.
    if (std::exchange(previous, error) != error && witnesses.size() < kWitnesses) witnesses.push_back(error);
  }
  if (results_rose == false) return false;
  if (witnesses.empty()) return results_rose || row.pair.by_name || (row.pair.by_values && !after_results);
  const auto votes = std::ranges::count_if(witnesses, [&](double error) { return error > risen; });
  return 2 * votes >= std::ssize(witnesses) && (is_kin || witnesses.front() > risen);
}

}  // namespace

std::vector<ProfileRow> MeasureLayers(std::span<const Layer> a, std::span<const Layer> b) {
  std::vector<ProfileRow> rows;
  for (const LayerPair& pair : PairLayers(a, b)) {
    const Layer &ours = a[pair.a], &theirs = b[pair.b];
    rows.push_back({pair, ours.values.ErrorTo(theirs.values)});
    if (ours.exact && theirs.exact) rows.back().float64_error = ours.exact->ErrorTo(*theirs.exact);
  }
  return rows;
}

Profile JudgeLayers(std::span<const Layer> a, std::span<const Layer> b, std::span<const ProfileRow> measured) {
  Profile profile;
  double largest = EpsilonOf(DType::kFloat64), largest_in_float64 = 0;
  bool after_results = false;
  for (size_t i = 0; i < measured.size(); ++i) {
    ProfileRow row = measured[i];
    const Layer &ours = a[row.pair.a], &theirs = b[row.pair.b];
    const double error = JudgedError(row);
    const double rounding = row.float64_error ? kFloat64Floor : std::max(ours.epsilon, theirs.epsilon);
    const double base = std::max(rounding, row.float64_error ? largest_in_float64 : largest);
    row.before = base;
    row.jump = std::isinf(base) ? (std::isinf(error) ? 1 : 0) : error / base;
    const bool is_kin =
        ours.is_module && theirs.is_module && (row.pair.by_name || ours.place.op_type == theirs.place.op_type);
    const bool counts = row.jump > kSuspectJump ? GoesOn(measured.subspan(i), RisenAfter(row, profile.rows, rounding),
                                                         is_kin, after_results)
                                                : !row.pair.is_guess() || base > kUnrelated / 2;
    (counts ? profile.rows : profile.spurious).push_back(row);
    if (!counts) continue;
    after_results |= row.pair.by_role;
    largest = std::max(largest, row.error);
    largest_in_float64 = std::max(largest_in_float64, row.float64_error.value_or(0));
    if (row.jump > (profile.jump ? profile.rows[*profile.jump].jump : kSuspectJump))
      profile.jump = profile.rows.size() - 1;
  }
  return profile;
}

}  // namespace steptape
