"""Every private PyTorch name that the core uses, looked up once, on import.

A required name that is missing stops the import. An optional one has a slower or plainer stand-in.
"""

from functools import reduce
from typing import Any

import torch
from torch.autograd import forward_ad

OPTIONAL_PATHS: list[str] = []  # A test imports the package with all of these hidden.


def required(path: str, owner: object = torch) -> Any:
    try:
        return reduce(getattr, path.split("."), owner)
    except AttributeError as error:
        raise ImportError(
            f"baracuda_torch supports PyTorch 2.11 to 2.16. PyTorch {torch.__version__} lacks "
            f"{path}: install a supported PyTorch, or a newer baracuda_torch."
        ) from error


def optional(path: str, stand_in: Any = None) -> Any:
    OPTIONAL_PATHS.append(path)
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return stand_in


require = required("_check")  # An assertion that also works on symbolic sizes.
SingleLevelFunction = required("autograd.function._SingleLevelFunction")
allow_single_level = required("_functorch.utils.enable_single_level_autograd_function")
transforms_active = required("_C._are_functorch_transforms_active")
forward_ad_enabled = required("_C._is_fwd_grad_enabled")
set_forward_ad_enabled = required("_C._set_fwd_grad_enabled")
SkipAutograd = required("_C._AutoDispatchBelowAutograd")
SkipVersioning = required("_C._AutoDispatchBelowADInplaceOrView")
BELOW_AUTOGRAD = required("_C._after_autograd_keyset")
BELOW_VERSIONING = required("_C._after_ADInplaceOrView_keyset")
view_base = required("Tensor._base.__get__")

# These have public equivalents, which cost more host time.
any_requires_grad = optional(
    "_C._any_requires_grad", lambda *args: any(getattr(x, "requires_grad", False) for x in args)
)
set_grad_enabled = optional("_C._set_grad_enabled", torch.set_grad_enabled)
unpack_dual = optional("_unpack_dual", lambda x, level: forward_ad.unpack_dual(x, level=level))
increment_versions = optional("_C._increment_version", torch.autograd.graph.increment_version)
is_jit_tracing = optional("_C._is_tracing", torch.jit.is_tracing)
raw_stream = optional(
    "_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)

# Without these PyTorch itself refuses, in turn: compiled autograd, saving an exported program that
# returns a named tuple, and (only after the write) writing to a view that it cannot track.
compiled_autograd_key = optional("autograd.Function._compiled_autograd_key")
register_namedtuple = optional("utils._pytree._register_namedtuple", lambda *_, **__: None)
_view_origin = optional("_C._autograd._get_creation_meta")
_ORDINARY_VIEW = optional("_C._autograd.CreationMeta.DEFAULT")

# Without any of these, eager calls go through the dispatcher.
thread_keys = optional("_C._dispatch_tls_local_include_set")
key_bits = optional("DispatchKeySet.raw_repr")
is_transform_wrapper = optional("_C._functorch.is_functorch_wrapped_tensor")
HAS_DUAL_LEVEL = optional("autograd.forward_ad._current_level") is not None

_HAS_EXPORT_FLAG = optional("compiler._is_exporting_flag") is not None
_frames = optional("_C._dynamo.eval_frame")
_traced_graph = optional("_C.TracingState.graph")
_tracing_state = optional("_C._get_tracing_state")


def schema_of(op: Any) -> Any:
    return required("_schema", op)


def is_untrackable_view(view: torch.Tensor) -> bool:
    """Whether autograd is known to refuse a write to ``view``."""
    return None not in (_view_origin, _ORDINARY_VIEW) and _view_origin(view) != _ORDINARY_VIEW


def may_be_in_dual_level() -> bool:
    return not HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Under PyTorch 2.11 the public function is also true in a plain ``torch.compile``."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def jit_script(function: Any) -> Any:
    """PyTorch 2.16 has no ``torch.jit.script``, but its old ONNX exporter still traces."""
    return required("jit._script.script")(function)


def jit_trace_so_far() -> Any:
    """The graph that ``torch.jit.trace`` is recording, or None if it cannot be had."""
    return _traced_graph(_tracing_state()) if _traced_graph and _tracing_state else None


def hidden_from_dynamo(function: Any) -> Any:
    """Mark a function that the dispatcher or the autograd engine calls.

    After a graph break, ``torch.compile`` would try to compile it as if it were the user's.
    Unlike ``torch.compiler.disable``, this costs nothing at the call or at import.
    """
    try:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    return function
