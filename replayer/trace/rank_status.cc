#include "replayer/trace/rank_status.h"

namespace steptape {

RankStatus ReadRankStatus(const TraceFiles& files, uint32_t rank) {
  const uint32_t number = files.FilesOf(rank).back().name.id.attempt;
  RankStatus status = {rank, {.number = number, .state = files.StateUnlessClosed(rank, number)}, {}};
  if (const Result<Bytes> bytes = files.ReadJournal(rank, number); bytes.ok()) {
    if (const Result<Journal> journal = DecodeJournal(*bytes); journal.ok()) status.attempt.TakeJournal(*journal);
  }
  if (Result<Ledger> ledger = files.ReadLedger(rank); ledger.ok()) {
    if (ledger->Of(number).closed) status.attempt.state = RunState::kFinished;
    status.pins = std::move(ledger->pins);
  }
  return status;
}

}  // namespace steptape
