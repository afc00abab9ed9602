#include <cmath>

#include "schema/recipe.h"
#include "tools/present/words.h"
#include "tools/viewer/routes.h"

namespace steptape::viewer {
namespace {

constexpr uint64_t kMostTileRows = 160, kMostTileColumns = 256;
constexpr size_t kBins = 48;
constexpr uint64_t kTableRows = 16, kTableColumns = 16;

std::optional<OwnedTensor> InStepBefore(Trace& trace, const Tensor& tensor) {
  std::shared_ptr<const Step> before = trace.LoadPrevious(tensor.step());
  const std::optional<Tensor> same = before != nullptr ? SameTensorIn(*before, tensor) : std::nullopt;
  return same ? std::optional(OwnedTensor{std::move(before), *same}) : std::nullopt;
}

template <typename Use>
Result<Json> WithMatrix(const Request& request, const Use& use) {
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.Borrow());
  STEPTAPE_ASSIGN(const OwnedTensor now, TensorAsked(*trace, request.question));
  const std::optional<OwnedTensor> before = request.question.change ? InStepBefore(*trace, now.tensor) : std::nullopt;
  if (request.question.change && !before)
    return MakeError(ErrorCode::kNotRecorded, "{} is not recorded in the step before", now.tensor.name());
  STEPTAPE_ASSIGN(Matrix matrix, Matrix::Of(now.tensor, request.question.slice, before ? &before->tensor : nullptr));
  return use(matrix);
}

}  // namespace

Result<OwnedTensor> TensorAsked(Trace& trace, const Address& address) {
  STEPTAPE_ASSIGN(std::shared_ptr<const Step> step, StepAsked(trace, address));
  STEPTAPE_ASSIGN(const Tensor tensor, trace.Find(*step, address.tensor, address.call));
  return OwnedTensor{std::move(step), tensor};
}

Result<Json> AnswerTensor(const Request& request) {
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.Borrow());
  STEPTAPE_ASSIGN(const OwnedTensor found, TensorAsked(*trace, request.question));
  const Tensor& tensor = found.tensor;
  const std::optional<OwnedTensor> before = InStepBefore(*trace, tensor);
  Json json = TensorJson(tensor);
  json.update(AdjacentJson(*trace, found.step->number));
  json.update({{"calls", found.step->layout->Calls(tensor.node().name).size()},
               {"before", before ? TensorJson(before->tensor) : Json()},
               {"rerunnable", !found.step->layout->Calls(kRecipeName).empty()},
               {"why_not_kept", tensor.is_kept() || tensor.summary() == nullptr ? "" : tensor.WhyNotKept()}});
  return json;
}

Result<Json> PictureJson(Matrix& matrix, uint64_t most_rows, const ProgressCallback& progress) {
  STEPTAPE_ASSIGN(const Picture picture, PictureOf(matrix, most_rows, kMostTileColumns, kBins, progress));
  Json::array_t tiles;
  for (const double tile : picture.tiles) tiles.push_back(std::isnan(tile) ? NumberJson(tile) : RoundedJson(tile));
  const std::optional<Picture::Position>& bad = picture.first_non_finite;
  return Json{{"rows", matrix.rows()},
              {"columns", matrix.columns()},
              {"tile_rows", picture.tile_rows},
              {"tile_columns", picture.tile_columns},
              {"width", picture.width},
              {"tiles", std::move(tiles)},
              {"nan", picture.nan},
              {"inf", picture.inf},
              {"zeros", picture.zeros},
              {"l2", NumberJson(picture.l2)},
              {"first_non_finite", bad ? Json{{"row", bad->row}, {"column", bad->column}} : Json()},
              {"min", std::isnan(picture.min) ? Json() : Json(picture.min)},
              {"max", std::isnan(picture.max) ? Json() : Json(picture.max)},
              {"histogram", picture.histogram}};
}

Result<Json> AnswerPicture(const Request& request) {
  return WithMatrix(request, [&](Matrix& matrix) { return PictureJson(matrix, kMostTileRows, request.progress); });
}

// As text, because JavaScript would round 64-bit integers.
Result<Json> ElementsJson(Matrix& matrix, const Question& question) {
  const uint64_t rows = std::min(kTableRows, matrix.rows()), columns = std::min(kTableColumns, matrix.columns());
  const uint64_t top = std::min(question.row, matrix.rows() - rows);
  const uint64_t left = std::min(question.column, matrix.columns() - columns);
  const std::optional<size_t> axis = matrix.column_axis();
  Json headings = Json::array(), lines = Json::array();
  for (uint64_t column = left; column < left + columns; ++column)
    headings.push_back(axis ? std::to_string(matrix.IndexOf(top, column)[*axis]) : "");
  for (uint64_t row = top; row < top + rows; ++row) {
    std::vector<std::string> index, cells;
    for (const int64_t number : matrix.IndexOf(row, left)) index.push_back(std::to_string(number));
    if (axis) index[*axis] = ":";
    for (uint64_t column = left; column < left + columns; ++column) {
      STEPTAPE_ASSIGN(const ElementReader::Element element, matrix.Read(row, column));
      cells.push_back(ElementText(element));
    }
    lines.push_back({{"index", index}, {"cells", cells}});
  }
  return Json{{"row", top}, {"column", left}, {"headings", headings}, {"lines", lines}};
}

Result<Json> AnswerElements(const Request& request) {
  return WithMatrix(request, [&](Matrix& matrix) { return ElementsJson(matrix, request.question); });
}

}  // namespace steptape::viewer
