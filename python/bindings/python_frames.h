#ifndef STEPTAPE_PYTHON_FRAMES_H
#define STEPTAPE_PYTHON_FRAMES_H

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Calls `visit` with the code and the byte offset of each of the calling thread's Python frames, innermost first, until
 * it returns 0. The caller need not hold the GIL, and `visit` must not count on having it. */
void steptape_visit_frames(int (*visit)(void* context, PyCodeObject* code, int offset), void* context);

#ifdef __cplusplus
}
#endif

#endif
