#include "tools/viewer/routes.h"

// A tensor of the first trace beside one of the second.
namespace steptape::viewer {
namespace {

constexpr uint64_t kMostPairRows = 100;  // The page has a pixel for each.

struct PairMatrices {
  Matrix a;
  Matrix b;  // In the layout of `a`, if there is a difference.
  Result<Matrix> difference;
  std::optional<Fit> fit;
};

Result<PairMatrices> MatricesOf(const Part& a, const Part& b, std::optional<bool> transposed) {
  Result<Matrix> of_a = Matrix::Of(a.tensor, a.slice), of_b = Matrix::Of(b.tensor, b.slice);
  if (!of_a.ok()) return Within("A", of_a.error());
  if (!of_b.ok()) return Within("B", of_b.error());
  const Result<Partner> partner = Partner::Of(a, b, transposed);
  if (!partner.ok()) return PairMatrices{*of_a, *of_b, partner.error(), {}};
  return PairMatrices{*of_a, of_a->Beside(*partner), of_a->DifferenceTo(*partner), partner->fit()};
}

template <typename Use>
Result<Json> WithPair(const Request& request, const Use& use) {
  const Question& question = request.question;
  STEPTAPE_ASSIGN(const Shelf::Loan trace_a, request.Borrow(question.a));
  STEPTAPE_ASSIGN(const Shelf::Loan trace_b, request.Borrow(question.b));
  STEPTAPE_ASSIGN(const OwnedTensor a, TensorAsked(*trace_a, question.a));
  STEPTAPE_ASSIGN(const OwnedTensor b, TensorAsked(*trace_b, question.b));
  STEPTAPE_ASSIGN(PairMatrices pair,
                  MatricesOf({a.tensor, question.a.slice}, {b.tensor, question.b.slice}, question.transposed));
  return use(std::move(pair));
}

}  // namespace

Result<Json> AnswerPair(const Request& request) {
  return WithPair(request, [&](PairMatrices pair) -> Result<Json> {
    const uint64_t pictures = pair.fit ? 3 : 2;
    // A matrix ends here, and with it the blocks that it holds.
    const auto draw = [&](Matrix matrix, uint64_t drawn) {
      return PictureJson(matrix, kMostPairRows, [&](uint64_t done, uint64_t total) {
        request.progress(drawn * total + done, pictures * total);
      });
    };
    STEPTAPE_ASSIGN(Json a, draw(std::move(pair.a), 0));
    STEPTAPE_ASSIGN(Json b, draw(std::move(pair.b), 1));
    STEPTAPE_ASSIGN(Json difference, pair.fit ? draw(std::move(*pair.difference), 2) : Result<Json>(Json()));
    return Json{{"a", std::move(a)},
                {"b", std::move(b)},
                {"difference", std::move(difference)},
                {"fit", pair.fit ? Json(Name(*pair.fit)) : Json()},
                {"why_no_difference", pair.fit ? "" : pair.difference.error().message}};
  });
}

Result<Json> AnswerPairElements(const Request& request) {
  const Question& question = request.question;
  return WithPair(request, [&](PairMatrices pair) -> Result<Json> {
    if (question.table == "a" || question.table == "b")
      return ElementsJson(question.table == "a" ? pair.a : pair.b, question);
    if (!pair.difference.ok()) return pair.difference.error();
    return ElementsJson(*pair.difference, question);
  });
}

}  // namespace steptape::viewer
