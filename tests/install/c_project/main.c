/* Records one op, whose output has a NaN, into the trace that its argument names. */
#include <math.h>
#include <stdio.h>
#include <steptape/recorder_c.h>

int main(int argc, char** argv) {
  steptape_recorder* recorder = NULL;
  if (argc != 2 || steptape_open(argv[1], NULL, &recorder) != STEPTAPE_OK) {
    puts(steptape_last_error());
    return 1;
  }
  const float numbers[] = {1, NAN, 3};
  const int64_t shape[] = {3};
  const steptape_tensor output = {.data = numbers, .dtype = STEPTAPE_FLOAT32, .ndim = 1, .shape = shape};
  steptape_op_record op = STEPTAPE_OP_INIT;
  op.name = "divide";
  op.outputs = &output;
  op.output_count = 1;

  int64_t step = 0;
  steptape_begin_step(recorder, NULL, &step);
  steptape_op(recorder, &op);
  steptape_end_step(recorder, step);
  return steptape_close(recorder);
}
