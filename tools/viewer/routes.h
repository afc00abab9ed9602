#pragma once

#include "replayer/overview/matrix.h"
#include "tools/present/json.h"
#include "tools/viewer/shelf.h"

// What the page can ask. Each answer is what the replayer says, as JSON. web/src/answers.ts has their shapes.
namespace steptape::viewer {

struct Request {
  Shelf& shelf;
  Question question;
  // It throws once the page no longer waits.
  ProgressCallback progress;
  ProgressCallback progress_without_throwing;
  // Sends an answer that a better one will replace.
  std::function<void(const Json&)> send_draft;

  // One rank's own tensors.
  Result<Shelf::Loan> BorrowRank() const { return shelf.Borrow(question, Shelf::Parts::kAsRecorded); }
  Result<Shelf::Loan> Borrow() const { return Borrow(question); }
  Result<Shelf::Loan> Borrow(const Address& address) const {
    return shelf.Borrow(address, Shelf::Parts::kJoinedUnlessRankIsNamed, progress_without_throwing);
  }
};

// The run over time.
Result<Json> AnswerRun(const Request& request);
Result<Json> AnswerLayers(const Request& request);
Result<Json> AnswerRanks(const Request& request);
Result<Json> AnswerHistory(const Request& request);

// One step.
Result<Json> AnswerStep(const Request& request);
Result<Json> AnswerOp(const Request& request);
Result<Json> AnswerNextHit(const Request& request);

// One tensor.
Result<Json> AnswerTensor(const Request& request);
Result<Json> AnswerPicture(const Request& request);
Result<Json> AnswerElements(const Request& request);
// The one that the address names. Without a step, in the last.
Result<OwnedTensor> TensorAsked(Trace& trace, const Address& address);
Result<Json> PictureJson(Matrix& matrix, uint64_t most_rows, const ProgressCallback& progress);
// The table that begins at the question's row and column.
Result<Json> ElementsJson(Matrix& matrix, const Question& question);

// A tensor of each trace.
Result<Json> AnswerPair(const Request& request);
Result<Json> AnswerPairElements(const Request& request);

// Analyses.
Result<Json> AnswerCheck(const Request& request);
Result<Json> AnswerRule(const Request& request);
Result<Json> AnswerWhy(const Request& request);
Result<Json> AnswerDiff(const Request& request);
Result<Json> AnswerCompare(const Request& request);

// Five digits, which is all that a picture needs, or null for NaN.
Json RoundedJson(double value);
// The `previous` and the `next` step.
Json AdjacentJson(const Trace& trace, int64_t step);
// The address's, or else the last.
Result<std::shared_ptr<const Step>> StepAsked(Trace& trace, const Address& address);

}  // namespace steptape::viewer
