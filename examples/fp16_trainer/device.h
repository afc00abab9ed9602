// A stand-in for an accelerator: float16 matrices, and streams that run numbered tasks and flag those that overflow.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "steptape/recorder.h"

#define STRINGIFY(text) #text
#define AT_LINE(line) __FILE__ ":" STRINGIFY(line)
#define HERE AT_LINE(__LINE__)

uint16_t ToFloat16(float value);
float FromFloat16(uint16_t bits);

struct Matrix {
  std::string name;
  std::array<int64_t, 2> shape = {};
  std::vector<uint16_t> bits;

  int64_t rows() const { return shape[0]; }
  int64_t columns() const { return shape[1]; }
  float operator()(int64_t row, int64_t column) const { return FromFloat16(bits[row * columns() + column]); }
  steptape::TensorView view() const {
    return {.data = bits.data(), .dtype = steptape::DType::kFloat16, .shape = shape};
  }
};

using Formula = std::function<float(int64_t row, int64_t column)>;

Matrix MakeMatrix(std::string name, int64_t rows, int64_t columns, const Formula& formula);

// Each stream is used by one thread.
class Stream {
 public:
  Stream(steptape::Recorder& recorder, int32_t id) : recorder_(recorder), id_(id) {}

  // Computes in float32 and rounds to float16, as an accelerator does. It fills in the op's outputs, stream and task.
  Matrix Run(steptape::OpRecord op, int64_t rows, int64_t columns, const Formula& formula);

 private:
  steptape::Recorder& recorder_;
  int32_t id_;
  int64_t next_task_ = 0;
};
