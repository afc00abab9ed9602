"""Every use of a private part of PyTorch, each with the feature that is lost without it.

A part that this release lacks is replaced by something harmless, and a recording says what that costs when it starts.
The probe's C++ is checked by its compiler instead, and reads `Tensor._cdata`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import operator
import pkgutil
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn

from .._messages import warn_once

_Function = TypeVar("_Function", bound=Callable[..., object])
_missing: dict[str, str] = {}  # Each part, with what is lost.


def _part(path: str, lost: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        _missing[path] = lost
        return otherwise


def _check(what: str, is_there: bool, lost: str) -> None:
    if not is_there:
        _missing[what] = lost


def warn_of_missing_parts() -> None:
    for what, lost in list(_missing.items()):
        warn_once(f"PyTorch {torch.__version__} has no {what.replace(':', '.')}, so {lost}")


def _names_in(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return (*code.co_names, *code.co_varnames, *code.co_cellvars) if code else ()


# Modules

children_of: Callable[[nn.Module], Mapping[str, nn.Module | None]] = operator.attrgetter("_modules")
parameters_of: Callable[[nn.Module], Mapping[str, torch.Tensor | None]] = operator.attrgetter("_parameters")
buffers_of: Callable[[nn.Module], Mapping[str, torch.Tensor | None]] = operator.attrgetter("_buffers")
_check(
    "Module._parameters", {"_modules", "_parameters", "_buffers"} <= set(vars(nn.Module())), "no model can be recorded"
)
_check(
    "Module._non_persistent_buffers_set",
    hasattr(nn.Module(), "_non_persistent_buffers_set"),
    "exports hold every buffer",
)
_check(
    "kwargs in Module._call_impl",
    "kwargs" in _names_in(getattr(nn.Module, "_call_impl", None)),
    "keyword inputs are not recorded",
)

# The attributes under which torch.compile, FSDP and checkpoint wrappers keep the real module.
COMPILED_MODULE = "_orig_mod"
WRAPPED_MODULES = frozenset({COMPILED_MODULE, "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
# The function of torch.nn.modules.module by which torch.compile decides to warn of global hooks.
ANY_GLOBAL_HOOK = "_has_any_global_hook"
has_any_global_hook = _part(f"torch.nn.modules.module:{ANY_GLOBAL_HOOK}", "torch.compile may warn of Steptape's hooks")
_part("torch.nn.modules.module:_global_forward_hooks", "modules are not recorded")
is_tracing: Callable[[], bool] = _part("torch._C:_is_tracing", "torch.jit.trace is recorded as a step", bool)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def table_shared_with_replicas(module: nn.Module) -> object:
    """nn.DataParallel makes shallow copies of a module, which have this object in common with it."""
    return vars(module).get("_forward_hooks")


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def global_hook_tables() -> Iterator[dict[int, object]]:
    names = vars(nn.modules.module)
    return (table for name, table in names.items() if name.startswith("_global_") and isinstance(table, dict))


def keyword_arguments(caller: FrameType) -> object:
    """Torch does not pass them to a global pre-hook, so they are read from the frame that called it."""
    return caller.f_locals.get("kwargs")


# Optimizers and gradient scalers

_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(id).__code__
_check(
    "GradScaler._per_optimizer_states",
    "_per_optimizer_states" in _names_in(torch.amp.GradScaler.update),
    "skipped updates end no step",
)


def optimizer_step_frame() -> FrameType:
    """The frame in which torch runs an optimizer's hooks and its step. Call it from such a hook."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != _STEP_WRAPPER.co_name and frame.f_back is not None:
        frame = frame.f_back
    return frame


def optimizer_inside(wrapper: object) -> object:
    """What the wrappers of Accelerate, Lightning, DeepSpeed and Megatron hold, or None."""
    attributes = getattr(wrapper, "__dict__", {})
    return attributes.get("optimizer") or attributes.get("_optimizer")


def loss_scale_of(scaler: object) -> torch.Tensor | None:
    """A scaler has none until it is used."""
    return getattr(scaler, "_scale", None)


def overflow_flags_of(scaler: object) -> dict[int, list[torch.Tensor]]:
    """By the id of each optimizer that the scaler has unscaled since its last update."""
    states = getattr(scaler, "_per_optimizer_states", {})
    return {optimizer: list(state["found_inf_per_device"].values()) for optimizer, state in states.items()}


# Tensors and ops

is_zero_tensor: Callable[[torch.Tensor], bool] = _part(
    "torch:Tensor._is_zerotensor", "zero tensors may be misread", lambda _: False
)
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
_part("torch:Tensor._version", "DDP's reduced gradients are not recorded")
tensor_of_capsule = _part("torch._C:_wrap_tensor_impl", "ROCm and XPU tensors are not recorded")
has_tensor_handles = _part("torch:Tensor._cdata", "the probe cannot be used") is not None
cxx11_abi = int(_part("torch._C:_GLIBCXX_USE_CXX11_ABI", "the probe may not link", True))
_MODES_SEE_US = "your dispatch and function modes may see Steptape's ops"
_no_function_modes = _part("torch._C:DisableTorchFunction", _MODES_SEE_US, contextlib.nullcontext)
_no_dispatch_modes = _part("torch._C:_DisableTorchDispatch", _MODES_SEE_US, contextlib.nullcontext)
_no_transforms = _part("torch._C:_DisableFuncTorch", "torch.func may see Steptape's ops", contextlib.nullcontext)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _no_function_modes(), _no_dispatch_modes(), _no_transforms():
        yield


def local_tensor_of(dtensor: Any) -> Any:
    """`to_local` would add a node to the autograd graph."""
    return dtensor._local_tensor


custom_op_definitions: Mapping[str, Any] = _part("torch._library.custom_ops:OPDEFS", "custom ops may be missed", {})


def send_through_dispatcher(definition: Any) -> Callable[[], None] | None:
    """Turns off the short cut that newer releases have for a custom op. Returns what turns it on again."""
    op: Any = getattr(definition, "_opoverload", None)
    if getattr(op, "_pyobj_dispatcher", None) is None:
        return None
    op._enable_pyobj_dispatch(False)
    return functools.partial(op._enable_pyobj_dispatch, True)


# DataLoader

_NO_LOADERS = "`check` knows nothing of DataLoaders"
batches_delivered_by: Callable[[object], int] = operator.attrgetter("_num_yielded")
_check(
    "_BaseDataLoaderIter._num_yielded",
    "_num_yielded" in _names_in(_part("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", _NO_LOADERS)),
    _NO_LOADERS,
)


def counts_batches(iterator: object) -> bool:
    return hasattr(iterator, "_num_yielded")


# Autograd

_NO_HELD_GRAPHS = "a buffer that holds a graph is not named"
next_node_number: Callable[[], int] = _part("torch.autograd:_get_sequence_nr", _NO_HELD_GRAPHS, int)
number_of_node: Callable[[object], int] = operator.methodcaller("_sequence_nr")
_part("torch.autograd.graph:Node._sequence_nr", _NO_HELD_GRAPHS)
_part("torch:Tensor._base", _NO_HELD_GRAPHS)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


backward_pass_id: Callable[[], int] = _part(
    "torch._C:_current_graph_task_id", "recomputed modules read as forward calls", lambda: -1
)
_has_forward_gradients = _part(
    "torch._C:_is_fwd_grad_enabled", "reentrant checkpoints may be thinned out", lambda: True
)


def is_inside_autograd_function() -> bool:
    """Its forward runs without grad mode, as under reentrant checkpointing, and yet is part of the training pass."""
    return not _has_forward_gradients() and not torch.is_inference_mode_enabled()


after_this_backward_pass: Callable[[Callable[[], None]], None] = _part(
    "torch.autograd:Variable._execution_engine.queue_callback", "reduced gradients are recorded only at the update", id
)
_NO_LOSSES = "an unchanged script's losses are not logged"
_run_engine = _part("torch.autograd:_engine_run_backward", _NO_LOSSES)
_frames = _part("torch._C._dynamo:eval_frame", _NO_LOSSES)
_skips_frames = _part("torch._C._dynamo:eval_frame._FrameExecStrategy", _NO_LOSSES) is not None
_check(
    "MulBackward0._saved_other",
    hasattr(getattr(torch._C._functions, "MulBackward0", None), "_raw_saved_other"),
    "scaled losses are not logged",
)


def wrap_autograd_engine(wrapper_of: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """It wraps what `torch.autograd.backward` calls, because TorchScript knows that function by its identity."""
    if _run_engine is None or not _skips_frames:
        return
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward
    wrapper = wrapper_of(run)
    # Only this frame is kept from torch.compile, so hooks that the pass runs are compiled if they would have been.
    # torch.compiler.disable(recursive=False) does that too, but raises inside torch.export.
    never_traced(wrapper, with_callees=False)
    autograd._engine_run_backward = autograd.graph._engine_run_backward = functools.wraps(run)(wrapper)


def saved_factor_of(node: Any) -> torch.Tensor | None:
    """The second factor of a product. None for another node, or if reading it would run a hook of the script's."""
    if node is None or node.name() != "MulBackward0" or node._raw_saved_other.unpack_hook is not None:
        return None
    return cast("torch.Tensor | None", node._saved_other)


# torch.distributed

active_ddp_module: Callable[[], nn.Module | None] = _part(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module",
    "DDP is seen only if the recording is given its wrapper",
    lambda: None,
)
_NO_GROUPS: dict[str, Any] = {}
process_group_named: Callable[[str], Any] = (
    _part(
        "torch.distributed.distributed_c10d:_resolve_process_group",
        "collectives are not recorded",
        _NO_GROUPS.__getitem__,
    )
    if torch.distributed.is_available()
    else _NO_GROUPS.__getitem__
)


class FlatUnit(NamedTuple):
    """What one FullyShardedDataParallel wrapper has flattened."""

    flat: torch.Tensor
    shard: torch.Tensor
    gradient: torch.Tensor | None
    group: Any  # None if it does not shard.
    # Each parameter's module, attribute, shape and place in the flat one, and with use_orig_params the parameter.
    parameters: list[tuple[nn.Module, str, torch.Size, int, torch.Tensor | None]]


def flat_unit_of(module: Any) -> FlatUnit | None:
    if not isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())):
        return None
    if (handle := cast("Any", module)._handle) is None:
        return None
    flat = handle.flat_param
    starts = itertools.accumulate(flat._numels_with_padding, initial=0)
    places = [start for start, is_padding in zip(starts, flat._is_padding_mask, strict=False) if not is_padding]
    rows = zip(flat._param_infos, flat._shapes, places, flat._params or itertools.repeat(None), strict=False)
    return FlatUnit(
        flat,
        getattr(flat, "_local_shard", flat),
        getattr(flat, "_cpu_grad", flat.grad) if flat.grad is None else flat.grad,
        handle.process_group if handle.uses_sharded_strategy else None,
        [(info.module, info.param_name, shape, place, original) for info, shape, place, original in rows],
    )


def ddp_reduces_this_call(wrapper: object) -> bool:
    return bool(getattr(wrapper, "require_forward_param_sync", False))


# torch.compile

_disable_dynamo = _part("torch._compile:_disable_dynamo", "Steptape's hooks import Dynamo", torch.compiler.disable)
short_dtype_names: Mapping[Any, str] = _part(
    "torch.utils._dtype_abbrs:dtype_abbrs", "some compiled kernels have no module", {}
)
set_grad_enabled = _part("torch._C:_set_grad_enabled", "no_grad is not seen in compiled code")
_running_node = _part("torch._C:_current_autograd_node", "compiled backward ops have no module", lambda: None)
# Why Dynamo runs its callbacks.
TRACING_TRIGGER, CUDA_GRAPH_TRIGGER = "DYNAMO", "CUDAGRAPH_RECORDING"


class CompilerPart(NamedTuple):
    """A function of the compiler that Steptape wraps."""

    module: str
    holder: str  # Its class, or "".
    name: str
    lost: str

    def owner(self) -> Any:
        """Call it once the module has been imported. None if this release lacks the function."""
        owner = getattr(sys.modules[self.module], self.holder, None) if self.holder else sys.modules[self.module]
        _check(".".join(filter(None, self[:3])), hasattr(owner, self.name), self.lost)
        return owner if hasattr(owner, self.name) else None


_NO_KERNELS = "Inductor's kernels are not recorded"
BACKEND_CALL = CompilerPart(
    "torch._dynamo.output_graph", "OutputGraph", "call_user_compiler", "compiled ops have no module and no line"
)
COMPILATION = CompilerPart(
    "torch._dynamo.callback", "CompilationCallbackHandler", "install_callbacks", "the compiler's own ops are recorded"
)
GUARD_BUILDER = CompilerPart(
    "torch._dynamo.guards", "CheckFunctionManager", "__init__", "a module with hooks is compiled again and again"
)
INDUCTOR_GRAPH_INIT = CompilerPart(
    "torch._inductor.output_code", "CompiledFxGraph", "__init__", "compiled kernels are placed less exactly"
)
INDUCTOR_GRAPH_CALL = CompilerPart("torch._inductor.output_code", "CompiledFxGraph", "__call__", _NO_KERNELS)
AOT_EAGER_COMPILER = CompilerPart("torch._dynamo.backends.debugging", "", "boxed_nop", "aot_eager's ops have no module")


class TracedFrame(NamedTuple):
    code: CodeType
    locals: Mapping[str, Any]
    globals: Mapping[str, Any]


def uncompiled(function: _Function) -> _Function:
    """Inside a compiled function, torch.compile takes on every Python frame, those of callbacks too. This stops it."""
    return cast("_Function", _disable_dynamo(function))


def is_called_by_inductor() -> bool:
    """With mode="reduce-overhead", it captures and replays CUDA graphs."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__", "").startswith("torch._inductor") for frame in frames)


def never_traced(function: _Function, *, with_callees: bool = True) -> _Function:
    """Dynamo never takes on a frame of this function. Unlike `uncompiled` that costs no time, and breaks no graph."""
    if _skips_frames:
        callees = _frames._FrameAction.SKIP if with_callees else _frames._FrameAction.DEFAULT
        _frames.set_code_exec_strategy(
            function.__code__, _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
        )
    return function


def guards_on_empty_hook_tables() -> bool:
    return not importlib.import_module("torch._dynamo.config").skip_nnmodule_hook_guards


def trigger_of_callbacks(arguments_of_install: tuple[Any, ...]) -> str:
    return str(arguments_of_install[1].name)


def drop_guards_on_global_hooks(arguments_of_builder: tuple[Any, ...]) -> None:
    """Dynamo sets them where it traces a module that has hooks of its own."""
    guards = arguments_of_builder[2].guards
    for guard in [guard for guard in guards if "nn_dot_modules_dot_module']._global_forward_" in guard.name]:
        guards.inner.discard(guard)


def traced_frame_of(output_graph: Any) -> TracedFrame | None:
    """None for an export, and for a graph that is to be saved. Those must get the backend's own function."""
    if output_graph.export or output_graph.package is not None:
        return None
    return TracedFrame(output_graph.root_tx.f_code, output_graph.local_scope, output_graph.global_scope)


def ready_to_call(function: Any) -> Any:
    """Has a lazy GraphModule make its code now. Dynamo would do that, but cannot through a wrapper."""
    module = getattr(function, "__self__", function)
    lazy = importlib.import_module("torch.fx._lazy_graph_module")._LazyGraphModule
    if not isinstance(module, lazy):
        return function
    lazy.force_recompile(module)
    return module.forward if getattr(function, "__name__", "") == "_lazy_forward" else function


def is_plain_boxed_function(function: object) -> bool:
    """It takes its arguments as one list, and is not an object that AOTAutograd's cache would save."""
    return isinstance(function, FunctionType) and getattr(function, "_boxed_call", False)


def text_of_graph(module: Any) -> str:
    """As Inductor stores its own."""
    graph = torch.fx.graph.CodeGen()
    boxed, module.graph._codegen = module.graph._codegen, graph
    try:
        return str(module.print_readable(print_output=False, include_stride=True, include_device=True))
    finally:
        module.graph._codegen = boxed


def lowered_graph(arguments_of_init: tuple[Any, ...]) -> tuple[Any, dict[str, str]]:
    """Inductor's last graph, and for each buffer the name of the node that it holds."""
    _, lowering, module = arguments_of_init[:3]
    nodes = {name: buffer.get_origin_node() for name, buffer in lowering.name_to_buffer.items()}
    return module, {name: node.name for name, node in nodes.items() if node is not None}


def numbers_of(value: object, most: int) -> Any:
    """Those of a small constant, as nested lists. The compiler's fake mode may be on."""
    if type(value) is not torch.Tensor or value.numel() > most or not value.is_cpu or value.is_complex():
        return None
    with without_modes():
        return value.tolist()


def texts_of_inductor_graph(graph: Any) -> tuple[str, str]:
    """Its wrapper's code, and its graph of ATen ops."""
    return graph.source_code, graph.inductor_post_grad_graph_str


def constants_of(graph: Any) -> Mapping[str, torch.Tensor]:
    return graph.constants or {}


def facts_of_inductor_graph(graph: Any) -> dict[str, Any]:
    return {
        "is_backward": bool(graph.fx_kwargs.get("is_backward")),
        "uses_cuda_graphs": graph.cudagraph_info is not None and "cuda" in graph.device_types,
        "written": list(graph.mutated_input_idxs),
    }


def wrapper_globals(graph: Any) -> list[dict[str, Any]]:
    """Of each module that has been loaded from the graph's wrapper."""
    modules = importlib.import_module("torch._inductor.codecache").PyCodeCache.modules
    scopes = [vars(module) for module in modules if getattr(module, "key", None) == graph.cache_key]
    if not scopes and graph.compiled_fn_runner is not None:  # The list has been cleared.
        return [type(graph.compiled_fn_runner).call.__globals__]
    return scopes


def triton_signature(kernel: Any) -> tuple[Mapping[str, str], Collection[str]] | None:
    """Its arguments' types by their names, and those that it is said to write. None for any other object."""
    signature = getattr(kernel, "triton_meta", {}).get("signature")
    return (signature, getattr(kernel, "mutated_arg_names", ())) if signature else None


def parameters_of_op(name: str) -> list[Any]:
    """For a name such as "aten.copy_.default". Without a schema, as for a higher-order op, there are none."""
    try:
        return list(schema_of(operator.attrgetter(name)(torch.ops)).arguments) if name.count(".") == 2 else []
    except AttributeError:
        return []


def number_of_running_node() -> int:
    """In a backward pass, that of the autograd node."""
    node = _running_node()
    return -1 if node is None else number_of_node(node)


# Executing recorded ops again

_NO_RERUN = "steps cannot be rerun"
negated_view: Callable[[torch.Tensor], torch.Tensor] = _part("torch:_neg_view", _NO_RERUN)
find_schema: Callable[[str, str], object] = _part("torch._C:_dispatch_find_schema_or_throw", _NO_RERUN)
takes_numbers_as_tensors: Callable[[str], bool] = _part("torch._C:_should_allow_numbers_as_tensors", _NO_RERUN)
schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")


def inductor_primitive(name: str) -> Any:
    importlib.import_module("torch._inductor.inductor_prims")
    return getattr(torch.ops.prims, name).default


# The public function imports Inductor, which takes seconds.
set_deterministic = _part(
    "torch._C:_set_deterministic_algorithms", "rerun starts slowly", torch.use_deterministic_algorithms
)
