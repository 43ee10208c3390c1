"""Writes the torch calls between models onto the tape: data preparation, loss code, clipping."""

import functools
import os
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from amp_guard import measure
from amp_guard.hooks import call_sites, compat, custom_functions, patches
from amp_guard.replay.recording import GradientOf, OldValues, RecordedCall, Recording
from amp_guard.replay.state import RandomState, is_copyable
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.notices import own_failure

_TORCH = os.path.dirname(torch.__file__)
# These walk over every gradient on every step. They make no bad value, and recording them would
# cost more than all the rest.
_GRADIENT_CHORES = frozenset(
    os.path.join(_TORCH, *path.split("/"))
    for path in ("nn/utils/clip_grad.py", "optim/optimizer.py", "utils/_foreach_utils.py")
)
_NORMS = ("_foreach_norm", "linalg_vector_norm")
_SCALER = os.path.join(_TORCH, "amp", "grad_scaler.py")
_RANDOM = re.compile(
    r"rand|drop|bernoulli|multinomial|normal|uniform|gumbel|poisson|rrelu|sample|"
    r"exponential|cauchy|geometric|gamma|binomial|attention|orthogonal"
)
_UNRECORDED = frozenset(
    {"size", "dim", "numel", "item", "tolist", "numpy", "stride", "element_size", "data_ptr"}
    | {"__len__", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__"}
    | {"__hash__", "__reduce_ex__", "__deepcopy__", "__array__", "untyped_storage", "backward"}
    | {"_set_grad_enabled", "device", "share_memory_", "record_stream", "is_floating_point"}
)
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_OPERATORS_IN_PLACE = re.compile(r"__(setitem|i(add|sub|mul|truediv|floordiv|div|mod|pow))__")
_OVERWRITES = frozenset({"copy_", "__setitem__", "fill_", "zero_", "normal_", "uniform_"})
_LARGEST_SAVED = 2**22
_LARGEST_SAVED_PARAMETER = 2**14


class Owner(Protocol):
    def before_gradient_write(self, name: str) -> None: ...
    def before_parameter_write(self, parameter: torch.Tensor) -> None: ...
    def before_strict_norm(self, gradients: list[torch.Tensor]) -> None: ...
    def tape_grew(self) -> None: ...


class _Traits(NamedTuple):
    name: str
    recorded: bool
    writes: bool
    random: bool


@functools.lru_cache(maxsize=4096)
def _traits(function: Any) -> _Traits:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        if name == "__get__":
            return _Traits(attribute, attribute in _TENSOR_PROPERTIES, False, False)
        return _Traits(
            f"{attribute}=", attribute in ("requires_grad", "data"), attribute == "data", False
        )
    name = name.split(".")[0]
    writes = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    writes = writes or _OPERATORS_IN_PLACE.fullmatch(name) is not None
    recorded = name not in _UNRECORDED and not name.startswith(("_record_function", "is_"))
    return _Traits(name, recorded, writes, _RANDOM.search(name) is not None)


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Recording, owner: Owner) -> None:
        super().__init__()
        self.tape = tape
        self.owner = owner
        self.active = True
        self.records_parameter_writes = False
        """Off until training starts: a replay must not initialise the model again."""
        compat.hide_from_dynamo(Recorder._before.__code__, callees=True)
        compat.hide_from_dynamo(Recorder._after.__code__, callees=True)
        compat.hide_from_dynamo(Recorder.__torch_function__.__code__, callees=False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        entry = self._before(func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except BaseException as error:
            if entry is not None:
                entry.function = _nothing
            if isinstance(error, NumericsError):
                # `Tensor.backward` has called itself again through us, which helps no reader.
                error.__traceback__ = None
            raise
        if entry is not None:
            self._after(entry, result)
        return result

    def _before(self, function: Any, args: Any, kwargs: Any) -> RecordedCall | None:
        if not self.active or patches.thread.listener is None:
            return None
        try:
            traits = _traits(function)
        except TypeError:
            return None
        if not traits.recorded and traits.name not in ("grad", "grad="):
            return None
        frame = sys._getframe(2)
        caller = frame.f_code.co_filename
        if caller == _SCALER:
            return None
        if caller in _GRADIENT_CHORES:
            if traits.writes and traits.name != "detach_":
                self.owner.before_gradient_write(traits.name)
            elif traits.name in _NORMS and (gradients := _insisted_finite(frame)):
                self.owner.before_strict_norm(gradients)
            return None
        if compat.in_functorch():
            self.tape.gaps.add("code inside torch.func transforms is not recorded")
            return None
        if compat.current_node() is not None or measure.capturing() or torch.jit.is_tracing():
            return None
        with compat.no_torch_function():
            if traits.writes or kwargs.get("inplace") or "out" in kwargs:
                targets = tensors_in(kwargs.get("out", args[0] if args else kwargs.get("tensor")))
            else:
                targets = []
            # The owner may find harm and raise, which must reach the user.
            self.owner.tape_grew()
            for target in targets:
                self._announce(self.tape.owner(target), traits.name)
            try:
                return self._record(function, traits, args, kwargs, targets)
            except Exception as error:
                self.tape.gaps.add(f"a call of {traits.name} could not be recorded")
                own_failure("a torch call could not be recorded for replay", error)
                return None

    def _announce(self, written: object, name: str) -> None:
        if isinstance(written, GradientOf):
            self.owner.before_gradient_write(name)
        elif isinstance(written, Parameter) or (
            isinstance(written, torch.Tensor) and written.requires_grad and written.is_leaf
        ):
            self.owner.before_parameter_write(written)

    def _record(
        self, function: Any, traits: _Traits, args: Any, kwargs: Any, targets: list[torch.Tensor]
    ) -> RecordedCall | None:
        tape = self.tape
        if not traits.recorded:
            if traits.name == "grad" and args[0].is_leaf:
                tape.gradients[id(args[0].grad)] = args[0]
            elif traits.name == "grad=" and args[1] is not None:
                self.owner.before_gradient_write("assign")
                tape.gradients[id(args[1])] = args[0]
                function = _assign_gradient
                return tape.add(function, traits.name, args, kwargs, call_sites.here())
            return None
        in_function = not torch.is_grad_enabled() and self.note_custom_function()
        if in_function:
            return None
        site = call_sites.here()
        patches.notice_compiler()
        if any(code.co_name == compat.COMPILED_FRAME for code, _ in site.stack):
            # Generated code, of which we would see the allocations and miss the kernels.
            tape.gaps.add("a compiled function was not recorded")
            return None
        owners = [tape.owner(target) for target in targets]
        if not self.records_parameter_writes and any(isinstance(o, Parameter) for o in owners):
            return None
        if traits.name == "data=":
            if (args[0].shape, args[0].dtype, args[0].device) != (
                args[1].shape,
                args[1].dtype,
                args[1].device,
            ):
                return None
            function = _assign_data
        saved = [self._save(owner, traits.name) for owner in owners]
        entry = tape.add(function, traits.name, args, kwargs, site)
        if not all(saved):
            # Its effect is in the tensor already, and there is no copy to start again from.
            entry.function = _first_argument
        if traits.random:
            generator = kwargs.get("generator")
            entry.random = RandomState.capture(*([generator] if generator else []))
        return entry

    def _after(self, entry: RecordedCall, result: Any) -> None:
        try:
            with compat.no_torch_function():
                self.tape.finish(entry, result)
        except Exception as error:
            own_failure("a torch call could not be recorded for replay", error)

    def _save(self, written: object, name: str) -> bool:
        """Keep what a write is about to destroy. False if the write cannot be run again."""
        if not isinstance(written, torch.Tensor):
            return True
        self.tape.written.add(compat.storage_key(written))
        is_parameter, overwrites = isinstance(written, Parameter), name in _OVERWRITES
        if id(written) in self.tape.saved or (overwrites and not is_parameter):
            return True
        limit = _LARGEST_SAVED_PARAMETER if is_parameter else _LARGEST_SAVED
        return (written.numel() <= limit and self.save(written)) or overwrites

    def save(self, tensor: torch.Tensor) -> bool:
        with patches.unobserved():
            values = tensor.detach()
            if not is_copyable(values):
                return False
            self.tape.saved.setdefault(id(tensor), OldValues(tensor, values.clone()))
        return True

    def note_custom_function(self) -> bool:
        """If we are inside a custom autograd function, record its `apply` in place of its ops."""
        if compat.forward_grad_enabled() or torch.is_inference_mode_enabled():
            return False
        running = custom_functions.outermost()
        if running is None:
            return False
        number, module = compat.next_sequence_nr() - 1, running.function.__module__
        if number not in self.tape.functions and not module.startswith("torch._functorch"):
            apply: Callable[..., Any] = running.function.apply
            args: Any = running.args
            if module.startswith(("torch.nn.parallel", "torch.distributed.fsdp")):
                apply, args = _pass_through, tensors_in(args)
            entry = self.tape.add(
                _as_outputs(apply), "apply", args, {}, call_sites.here(frame=running.caller)
            )
            entry.modes = entry.modes._replace(grad=True)
            entry.random = RandomState.capture()
            self.tape.functions[number] = entry
        return True


def _insisted_finite(frame: FrameType) -> list[torch.Tensor]:
    """The gradients, if clipping is about to raise an error of its own where one is not finite."""
    if frame.f_code.co_name == "<listcomp>" and frame.f_back is not None:
        frame = frame.f_back
    names = frame.f_locals
    return tensors_in(names.get("tensors")) if names.get("error_if_nonfinite") else []


def _as_outputs(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Number the results as autograd does, which counts those that are not tensors too."""

    def run(*args: Any) -> list[torch.Tensor]:
        result = apply(*args)
        results = result if isinstance(result, tuple) else (result,)
        return [item if isinstance(item, torch.Tensor) else torch.zeros(()) for item in results]

    return run


def _pass_through(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensors


def _assign_gradient(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    parameter.grad = gradient


def _assign_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """As a write, which a replay can undo."""
    tensor.data.copy_(values.detach())


def _first_argument(first: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    return first


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
