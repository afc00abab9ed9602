/* Ops run without the GIL, and taking it for each would make them wait for every busy Python thread. A thread's own
 * frames cannot change while it is in a call, so it may read them without the GIL, wherever their layout is known. This
 * is C because the interpreter's internal headers are. */
#include "python/bindings/python_frames.h"

#include <frameobject.h>

#if PY_VERSION_HEX < 0x030B0000

void steptape_visit_frames(int (*visit)(void*, PyCodeObject*, int), void* context) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  for (PyFrameObject* frame = thread == NULL ? NULL : thread->frame; frame != NULL; frame = frame->f_back) {
    if (!visit(context, frame->f_code, frame->f_lasti * (int)sizeof(_Py_CODEUNIT))) return;
  }
}

#elif PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED)

#define Py_BUILD_CORE
#include <internal/pycore_frame.h>

#if PY_VERSION_HEX < 0x030D0000
#define INNERMOST(thread) ((thread)->cframe->current_frame)
#define CODE_OF(frame) ((frame)->f_code)
#else
#define INNERMOST(thread) ((thread)->current_frame)
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#endif

void steptape_visit_frames(int (*visit)(void*, PyCodeObject*, int), void* context) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  for (_PyInterpreterFrame* frame = thread == NULL ? NULL : INNERMOST(thread); frame != NULL; frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) continue;
    if (!visit(context, CODE_OF(frame), _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT))) return;
  }
}

#else

void steptape_visit_frames(int (*visit)(void*, PyCodeObject*, int), void* context) {
  if (PyGILState_GetThisThreadState() == NULL) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame != NULL) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    PyFrameObject* outer = visit(context, code, PyFrame_GetLasti(frame)) ? PyFrame_GetBack(frame) : NULL;
    Py_DECREF(code);
    Py_DECREF(frame);
    frame = outer;
  }
  PyGILState_Release(gil);
}

#endif
