#include "network.h"

#include <algorithm>
#include <cmath>

namespace {

using steptape::Phase;

float Sum(int64_t count, const std::function<float(int64_t)>& term) {
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

int64_t LargestIn(const Matrix& matrix, int64_t row) {
  int64_t best = 0;
  for (int64_t column = 1; column < matrix.columns(); ++column)
    best = matrix(row, column) > matrix(row, best) ? column : best;
  return best;
}

// One worker's ops.
class Ops {
 public:
  Ops(Stream& stream, std::string worker) : stream_(stream), worker_(std::move(worker)) {}

  void StartBackward() { phase_ = Phase::kBackward; }

  Matrix Run(const std::string& name, const char* type, const char* source, steptape::Span<steptape::TensorRef> inputs,
             int64_t rows, int64_t columns, const Formula& formula) {
    return stream_.Run({.name = worker_ + "/" + name,
                        .type = type,
                        .inputs = inputs,
                        .phase = phase_,
                        .origin = {.scope = worker_, .source = source}},
                       rows, columns, formula);
  }

  Matrix Linear(const std::string& name, const char* source, const Matrix& x, const Matrix& weight,
                const Matrix& bias) {
    return Run(name, "MatMul", source, {x.name, weight.name, bias.name}, x.rows(), weight.columns(),
               [&](int64_t row, int64_t column) {
                 return bias(0, column) + Sum(x.columns(), [&](int64_t i) { return x(row, i) * weight(i, column); });
               });
  }

  // Appends the gradients of a Linear's weight and bias.
  void LinearGradients(const std::string& name, const Matrix& x, const Matrix& dy, std::vector<Matrix>& gradients) {
    gradients.push_back(Run(name + ".dweight", "MatMul", HERE, {x.name, dy.name}, x.columns(), dy.columns(),
                            [&](int64_t row, int64_t column) {
                              return Sum(x.rows(), [&](int64_t i) { return x(i, row) * dy(i, column); });
                            }));
    gradients.push_back(
        Run(name + ".dbias", "ReduceSum", HERE, {dy.name}, 1, dy.columns(),
            [&](int64_t, int64_t column) { return Sum(dy.rows(), [&](int64_t i) { return dy(i, column); }); }));
  }

 private:
  Stream& stream_;
  std::string worker_;
  Phase phase_ = Phase::kForward;
};

}  // namespace

Pass ForwardAndBackward(Stream& stream, const std::string& worker, const std::vector<Matrix>& parameters,
                        const Matrix& points, const Matrix& labels) {
  Ops ops(stream, worker);
  const int64_t batch = points.rows(), classes = labels.columns();
  const Matrix& output_weight = parameters[kOutputWeight];

  const Matrix hidden = ops.Linear("hidden", HERE, points, parameters[kHiddenWeight], parameters[kHiddenBias]);
  const Matrix active = ops.Run("relu", "ReLU", HERE, {hidden.name}, batch, hidden.columns(),
                                [&](int64_t row, int64_t column) { return std::max(hidden(row, column), 0.0F); });
  const Matrix logits = ops.Linear("logits", HERE, active, output_weight, parameters[kOutputBias]);
  // The bug: a softmax should first subtract each row's largest logit. This one works until the network grows
  // confident.
  const Matrix powers = ops.Run("exp", "Exp", HERE, {logits.name}, batch, classes,
                                [&](int64_t row, int64_t column) { return std::exp(logits(row, column)); });
  const Matrix chances =
      ops.Run("normalize", "Div", HERE, {powers.name}, batch, classes, [&](int64_t row, int64_t column) {
        return powers(row, column) / Sum(classes, [&](int64_t i) { return powers(row, i); });
      });
  const Matrix loss = ops.Run("nll", "NLLLoss", HERE, {chances.name, labels.name}, 1, 1, [&](int64_t, int64_t) {
    return Sum(batch, [&](int64_t row) { return -std::log(chances(row, LargestIn(labels, row))); }) /
           static_cast<float>(batch);
  });

  ops.StartBackward();
  const Matrix dlogits = ops.Run("dlogits", "SoftmaxGrad", HERE, {chances.name, labels.name}, batch, classes,
                                 [&](int64_t row, int64_t column) {
                                   return (chances(row, column) - labels(row, column)) / static_cast<float>(batch);
                                 });
  const Matrix dhidden = ops.Run("dhidden", "ReluGrad", HERE, {dlogits.name, output_weight.name, hidden.name}, batch,
                                 hidden.columns(), [&](int64_t row, int64_t column) {
                                   return hidden(row, column) <= 0 ? 0 : Sum(classes, [&](int64_t i) {
                                     return dlogits(row, i) * output_weight(column, i);
                                   });
                                 });
  Pass pass = {.loss = loss(0, 0), .gradients = {}};
  ops.LinearGradients("hidden", points, dhidden, pass.gradients);
  ops.LinearGradients("logits", active, dlogits, pass.gradients);
  for (int64_t row = 0; row < batch; ++row) pass.correct += LargestIn(logits, row) == LargestIn(labels, row);
  return pass;
}
