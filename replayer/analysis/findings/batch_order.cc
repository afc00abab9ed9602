#include "replayer/analysis/findings/batch_order.h"

#include <fmt/format.h>

#include <algorithm>

#include "replayer/trace/source_phrase.h"

namespace steptape {
namespace {

constexpr size_t kMostRememberedBatches = 1 << 16;
constexpr size_t kTellingRepeats = 8;  // A shuffle of a few batches does not give this many by chance.
constexpr size_t kFewestEchoes = 4;
constexpr size_t kLongestEcho = 16;  // More workers than this are rare, and full-batch training on one task is not.
constexpr size_t kShortestReplay = 3;

}  // namespace

void BatchOrder::Add(const Batch& batch) {
  const Step& step = batch.first_input.step();
  const LoaderProgress* loader = batch.loader;
  const Sighting now = {++count_, step.number, step.segment.attempt, loader != nullptr ? loader->position : 0};
  has_loader_ |= loader != nullptr;
  is_undecided_ = false;
  if (const auto known = seen_.find(batch.digest); known != seen_.end()) {
    AddRepeat(batch, std::exchange(known->second, now));
  } else {
    AddNew(batch);
    if (seen_.size() < kMostRememberedBatches) seen_.emplace(batch.digest, now);
  }
  if (loader != nullptr) furthest_position_ = std::max(furthest_position_, loader->position);
}

void BatchOrder::Interrupt() {
  has_seen_all_ &= seen_.empty();
  ++count_;
  echo_ = replay_ = {};
}

void BatchOrder::AddNew(const Batch& batch) {
  if (echo_.length > 0 && (echo_.length < kLongestEcho || has_loader_) && !batch.may_be_reused &&
      !batch.may_be_generated && !is_reused_) {
    // By chance a small data set gives an echo now and then, and not after every second batch.
    if (first_echo_.length == 0 || seen_.size() - echoes_from_ > 2 * first_echo_.length) {
      first_echo_ = {echo_.first, echo_.original};
      echoes_from_ = seen_.size();
    }
    is_undecided_ = true;
    if (++first_echo_.length == kFewestEchoes) {
      Report(first_echo_, fmt::format("Batch after batch comes {} times in a row.", echo_.length + 1),
             "If each of a DataLoader's workers yields the same data, split it between them with get_worker_info(), "
             "and seed each apart.");
    }
  }
  echo_ = {};
  if (replay_.length >= kShortestReplay && replay_began_early_) {
    is_undecided_ = true;
    if (++new_after_replay_ < kShortestReplay) return;
    Report(
        replay_,
        fmt::format("The data began again, and {} batches came a second time before any new one did.", replay_.length),
        "Save the position of the data with each checkpoint, and skip to it when the run resumes.");
  }
  replay_ = {};
}

void BatchOrder::AddRepeat(const Batch& batch, const Sighting& earlier) {
  ++repeats_;
  if (earlier.index + 1 != count_) {
    echo_ = {};
    return AddReplay(batch, earlier);
  }
  if (echo_.length++ == 0) echo_ = {batch.first_input.place(), earlier, 1};
  replay_ = {};
  AddEcho(batch);
}

void BatchOrder::AddEcho(const Batch& batch) {
  const LoaderProgress* loader = batch.loader;
  const bool is_first_echo = repeats_ == echo_.length;
  is_undecided_ = !is_reused_ && echo_.length <= kLongestEcho && seen_.size() > 1;
  if (loader != nullptr && echo_.length == kShortestReplay && loader->length != 1 && !loader->takes_first_at.empty()) {
    Report(echo_,
           fmt::format("Every step takes the first batch of a new iterator{}.",
                       ShortSource(", at ", loader->takes_first_at)),
           "Make the iterator once, outside the loop.");
  } else if (loader != nullptr && echo_.length == kTellingRepeats && loader->shuffles && loader->length > 1) {
    Report(echo_, "Every step has this batch, although the DataLoader shuffles.",
           "Seed the generator once, outside the loop.");
  } else if (is_first_echo && echo_.length == kTellingRepeats && seen_.size() >= kTellingRepeats &&
             !batch.may_be_reused) {
    Report(echo_, fmt::format("After {} different batches, step after step has this one.", seen_.size()),
           "Check that the loop still takes a new batch, as when its iterator has run out.");
  }
  // The loop has kept the batch for another update.
  is_reused_ |= batch.may_be_reused || (has_loader_ && loader == nullptr && !is_first_echo);
}

void BatchOrder::AddReplay(const Batch& batch, const Sighting& earlier) {
  if (replay_.length == 0 || earlier.index != replay_next_ || new_after_replay_ > 0) {
    replay_ = {batch.first_input.place(), earlier};
    const bool is_cut_short = batch.loader != nullptr && furthest_position_ <= batch.loader->length / 2;
    replay_began_early_ = repeats_ == 1 && has_seen_all_ && (is_cut_short || replay_.first.attempt != earlier.attempt);
  }
  new_after_replay_ = 0;
  replay_next_ = earlier.index + 1;
  ++replay_.length;
  const LoaderProgress* loader = batch.loader;
  const bool ignores_shuffle = loader != nullptr && loader->shuffles && earlier.position == loader->position;
  is_undecided_ = replay_began_early_ || ignores_shuffle;
  if (ignores_shuffle && !replay_began_early_ && replay_.length == kTellingRepeats) {
    Report(replay_, "The batches come in the same order as in the last epoch, although the DataLoader shuffles.",
           "Call sampler.set_epoch(epoch) on a DistributedSampler, and do not seed the generator again in each epoch.");
  }
}

void BatchOrder::Report(const Repeats& repeats, const std::string& message, std::string_view remedy) {
  if (found_) return;
  found_ = {Symptom::kRepeatedBatch, repeats.first,
            fmt::format("It is the batch of step {} again. {}", repeats.original.step, message)};
  found_->remedy = remedy;
}

}  // namespace steptape
