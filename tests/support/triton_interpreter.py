"""Has Inductor write Triton kernels for CPU tensors, and runs them in Triton's interpreter.

The wrapper and its kernel objects are those that a GPU would get. TRITON_INTERPRET=1 must be set before Triton is
imported, so this serves a process of its own.
"""

import contextlib
import inspect
import sys
from unittest import mock

import torch
import torch._inductor.compile_fx
import triton
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

BLOCK = 64


def _load(_, name, source, *__, **___):
    """The interpreter lacks libdevice, and has the same functions in the language."""
    return getattr(PyCodeCache.load(source.replace("libdevice.", "tl.")), name)


def _launch(kernel, *arguments, stream=None):
    names = list(inspect.signature(kernel.fn.fn).parameters)
    given = dict(zip(names, arguments, strict=False))
    grid = [triton.cdiv(given.get(f"{axis}numel", 1), BLOCK) for axis in "xyz"]
    kernel.fn[tuple(grid)](*arguments, **dict.fromkeys(names[len(arguments) :], BLOCK))


@contextlib.contextmanager
def interpreted_triton():
    backend = triton.compiler.make_backend(GPUTarget("cuda", 90, 32))
    answers = {"has_triton": True, "triton_backend": backend, "triton_hash_with_backend": "interpreter"}
    with contextlib.ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("torch.")]:
            for name in answers.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, return_value=answers[name]))
        stack.enter_context(mock.patch.object(triton_helpers, "set_driver_to_cpu"))
        stack.enter_context(mock.patch.object(AsyncCompile, "triton", _load))
        stack.enter_context(mock.patch.object(CachingAutotuner, "run", _launch))
        stack.enter_context(torch._inductor.config.patch(cpu_backend="triton", compile_threads=1))
        yield
