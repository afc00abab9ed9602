/* Uses the C API from C. */
#include "steptape/recorder_c.h"

int record_from_c(const char* path) {
  const char* keep[] = {"*"};
  steptape_options options = STEPTAPE_OPTIONS_INIT;
  options.keep = keep;
  options.keep_count = 1;
  options.start_step = 7;
  options.strict = 1;
  options.if_exists = STEPTAPE_IF_EXISTS_ERROR;
  steptape_recorder* recorder = NULL;
  const steptape_status opened = steptape_open(path, &options, &recorder);
  if (opened != STEPTAPE_OK) return opened;

  const float numbers[] = {1, 2, 3, 4};
  const int64_t shape[] = {2, 2}, transposed[] = {1, 2};
  const steptape_tensor weight = {.data = numbers, .dtype = STEPTAPE_FLOAT32, .ndim = 2, .shape = shape};
  const steptape_tensor output = {
      .data = numbers, .dtype = STEPTAPE_FLOAT32, .ndim = 2, .shape = shape, .strides = transposed};
  const steptape_tag tag = {"request", "42"};
  const steptape_origin origin = {"fc", "model.c:3", NULL, NULL, NULL};
  const char* inputs[] = {"w"};
  steptape_op_record op = STEPTAPE_OP_INIT;
  op.name = "fc/T";
  op.inputs = inputs;
  op.input_count = 1;
  op.outputs = &output;
  op.output_count = 1;
  op.stream = 1;
  op.task = 5;
  op.origin = &origin;

  steptape_step_options step_options = STEPTAPE_STEP_INIT;
  step_options.tags = &tag;
  step_options.tag_count = 1;

  int64_t step = 0;
  int wrong = steptape_begin_step(recorder, &step_options, &step) != STEPTAPE_OK;
  wrong |= steptape_op(recorder, &op) != STEPTAPE_OK;
  wrong |= steptape_overflow(recorder, 1, 5, STEPTAPE_NONE) != STEPTAPE_OK;
  wrong |= steptape_gradient(recorder, "w", &weight, NULL) != STEPTAPE_OK;
  wrong |= steptape_parameter(recorder, "w", &weight, NULL) != STEPTAPE_OK;
  wrong |= steptape_log(recorder, "loss", 0.5) != STEPTAPE_OK;
  wrong |= steptape_input(recorder, "broken", NULL, NULL) != STEPTAPE_INVALID_ARGUMENT;
  wrong |= steptape_end_step(recorder, step) != STEPTAPE_OK;
  wrong |= steptape_flush(recorder) != STEPTAPE_OK;
  steptape_stats stats;
  steptape_get_stats(recorder, &stats, sizeof(stats));
  wrong |= stats.steps_written != 1 || stats.faults != 1;
  wrong |= steptape_close(recorder) != STEPTAPE_INVALID_ARGUMENT;
  wrong |= steptape_op(NULL, &op) != STEPTAPE_OK || steptape_active(NULL);
  return wrong ? -1 : 0;
}
