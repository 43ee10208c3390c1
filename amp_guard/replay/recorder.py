"""Records the torch calls between models: data preparation, loss code, edits of gradients."""

import functools
import re
import sys
from collections.abc import Callable
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from amp_guard.hooks import call_sites, compat, custom_functions, patch_table, patches
from amp_guard.hooks.hiding import hide_from_dynamo, no_torch_function
from amp_guard.replay.calls import GradientOf, RecordedCall, Reference
from amp_guard.replay.rebinding import Rebinding
from amp_guard.replay.recording import Recording
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.notices import own_failure

_EXACT = frozenset({torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64})
_COLLECTIVES = "torch.distributed.distributed_c10d"
_WITH_EFFECTS = (_COLLECTIVES, "torch.autograd", "torch.nn.init")
_REDUCTIONS = frozenset({"all_reduce", "all_reduce_coalesced"})
_RECEIVES = re.compile("_?all_gather|all_to_all|reduce_scatter|i?recv|scatter")
_RANDOM = re.compile(
    r"rand|drop|bernoulli|multinomial|normal|uniform|gumbel|poisson|rrelu|sample|"
    r"exponential|cauchy|geometric|gamma|binomial|attention|orthogonal"
)
_UNRECORDED = frozenset(
    {"size", "dim", "numel", "stride", "element_size", "data_ptr"}
    | {"__len__", "__bool__", "__int__", "__index__", "__format__", "__repr__"}
    | {"__hash__", "__reduce_ex__", "__deepcopy__", "untyped_storage", "backward"}
    | {"_set_grad_enabled", "device", "share_memory_", "record_stream", "is_floating_point"}
)
_EXPORTS = frozenset({"item", "tolist", "numpy", "__float__", "__array__"})
_TESTS = re.compile(r"is(nan|(pos|neg)?inf|finite)|nan(_to_num_?|sum|mean|median|quantile)")
_SELF_TESTS = frozenset({"ne", "eq", "__ne__", "__eq__"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "__lt__", "__le__", "__gt__", "__ge__"})
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_OPERATORS_IN_PLACE = re.compile(r"__(setitem|i(add|sub|mul|truediv|floordiv|div|mod|pow))__")
_UPDATES_STATISTICS = re.compile("(batch|instance)_norm")
_OVERWRITES = frozenset({"copy_", "__setitem__", "fill_", "zero_", "normal_", "uniform_"})
_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty"})
# Each optimizer step calls these two, and to hash an op is slow.
_PROFILER_OPS = compat.profiler_ops()
_LARGEST_SAVED = 2**22
_LARGEST_SAVED_PARAMETER = 2**14
_MOST_SAVED_IN_SWEEP = 32
"""Of the parameters that are written before any model has run, and so need no rewinding."""


class WriteHandlers(NamedTuple):
    """Called before a recorded call runs. They may find harm and raise."""

    gradient_write: Callable[[str], None]
    parameter_write: Callable[[torch.Tensor], None]
    other_write: Callable[[torch.Tensor, str], None]
    trim: Callable[[], None]
    rebinding: Callable[[bool], None]
    """A new weight has been computed from an old one. True says that it is the last."""
    gradient_reduced: Callable[[torch.Tensor, Any], None]


class _Traits(NamedTuple):
    name: str
    writes: bool = False
    random: bool = False
    is_pure: bool = False
    """It changes nothing, so it can be recorded once its result is known."""
    tests: bool = False
    """It may be looking for non-finite values."""
    exports: bool = False
    """It hands values to Python or NumPy."""


@functools.lru_cache(maxsize=4096)
def _traits(function: Any) -> _Traits | None:
    """None for a call that the recorder passes over."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        if name == "__get__":
            return _Traits(attribute) if attribute in {*_TENSOR_PROPERTIES, "grad"} else None
        recorded = attribute in ("requires_grad", "data", "grad")
        return _Traits(f"{attribute}=", writes=attribute == "data") if recorded else None
    name = name.split(".")[0]
    if name in _UNRECORDED or name.startswith(("_record_function", "is_")):
        return None
    if function is torch.autograd.grad:
        name = "autograd.grad"
    writes = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    writes = writes or _OPERATORS_IN_PLACE.fullmatch(name) is not None
    random = _RANDOM.search(name) is not None
    has_effects = writes or random or _UPDATES_STATISTICS.search(name)
    has_effects = has_effects or getattr(function, "__module__", None) in _WITH_EFFECTS
    tests = name in _SELF_TESTS | _COMPARISONS or _TESTS.fullmatch(name) is not None
    return _Traits(name, writes, random, not has_effects, tests, name in _EXPORTS)


class Recorder(TorchFunctionMode):
    def __init__(self, recording: Recording, handlers: WriteHandlers) -> None:
        super().__init__()
        self._recording, self._handlers = recording, handlers
        self.active = True
        self._unrecorded = _EXACT
        self._rebinding: Rebinding | None = None

    def record_integers(self, wanted: bool) -> None:
        """An audit has to see indices and masks being made from rounded values."""
        self._unrecorded = frozenset() if wanted else _EXACT

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        if id(func) in _PROFILER_OPS:
            return _PROFILER_OPS[id(func)](*args, **kwargs)
        try:
            traits = _traits(func)
        except TypeError:
            traits = None
        if traits is None or not self.active or patches.thread.listener is None:
            return func(*args, **kwargs)
        if traits.exports:
            result = func(*args, **kwargs)
            if id(args[0]) == self._recording.scale_id:
                self._recording.reads_scale = True
            if type(result) is not int and not (type(result) is float and isfinite(result)):
                self._exported(func, traits, args, kwargs, result)
            return result
        if traits.tests and args:
            self._tested(traits.name, args)
        if traits.is_pure and not (kwargs and (kwargs.get("inplace") or "out" in kwargs)):
            result = func(*args, **kwargs)
            # A replay can take indices and masks as they were, since they hold no NaN.
            if type(result) is not torch.Tensor or result.dtype not in self._unrecorded:
                self._record(func, traits, args, kwargs, (result,))
            return result
        call = self._record(func, traits, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except BaseException:
            if call is not None:
                call.function = _nothing
            if traits.random and args:
                # As when `multinomial` refuses a NaN: if the loop goes on, it has dealt with it.
                with no_torch_function():
                    self._recording.note_test(args[0])
            raise
        if call is not None:
            self._after(call, result)
        return result

    def _tested(self, name: str, args: Any) -> None:
        if name in _COMPARISONS:
            with no_torch_function():
                return self._recording.note_comparison(args[0])
        is_test = name not in _SELF_TESTS or (len(args) > 1 and args[0] is args[1])
        if is_test and (frame := call_sites.calling_frame(2)):
            file = frame.f_code.co_filename
            with no_torch_function():
                if call_sites.is_users(file):
                    self._recording.note_test(args[0])
                elif file == torch.distributions.constraints.__file__:
                    self._recording.note_test(args[0], "validated")

    def _exported(
        self, function: Any, traits: _Traits, args: Any, kwargs: Any, result: Any
    ) -> None:
        """A replay needs the call only if the value may come back into torch and do harm."""
        try:
            with no_torch_function():
                if type(result) is np.ndarray and type(args[0]) is torch.Tensor and args[0].is_cpu:
                    self._recording.shared_with_numpy.add(args[0].untyped_storage())
                if not args[0].is_floating_point() or np.isfinite(result).all():
                    return
                frame = call_sites.calling_frame(2)
                if frame and call_sites.is_users(frame.f_code.co_filename):
                    self._recording.note_test(args[0], "exported")
            if (call := self._record(function, traits, args, kwargs)) is not None:
                self._recording.note_export(call)
        except NumericsError:
            raise
        except Exception as error:
            own_failure("a torch call could not be recorded for replay", error)

    def _record(
        self, function: Any, traits: _Traits, args: Any, kwargs: Any, results: tuple[Any, ...] = ()
    ) -> RecordedCall | None:
        """Record a call that is about to run, or a pure one that has given `results[0]`."""
        recording, name = self._recording, traits.name
        if compat.is_capturing():
            if compat.in_functorch():
                recording.gaps.add("code inside torch.func transforms is not recorded")
            return None
        if compat.current_node() is not None:
            return None
        with no_torch_function():
            if name == "grad":
                if args[0].is_leaf:
                    recording.note_gradient(args[0], args[0].grad)
                return None
            if recording.needs_trim:
                self._handlers.trim()
            owners: list[Reference] = []
            if traits.writes or (kwargs and (kwargs.get("inplace") or "out" in kwargs)):
                targets = tensors_in(kwargs.get("out", args[0] if args else kwargs.get("tensor")))
                recording.writing = name, args, kwargs
                try:
                    for target in targets:
                        self._announce(recording.owner(target), name)
                finally:
                    recording.writing = None
                owners = list(map(recording.owner, targets))
            try:
                call = self._add(function, traits, args, kwargs, owners)
                if results and call is not None:
                    recording.finish(call, result := results[0])
                    is_untrained = call.from_model and not call.modes.grad
                    if is_untrained and type(result) is torch.Tensor and not result.dim():
                        recording.note_scalar(call, result.detach())
            except Exception as error:
                recording.gaps.add(f"a call of {name} could not be recorded")
                own_failure("a torch call could not be recorded for replay", error)
                return None
            if self._rebinding is not None and results and call is not None:
                self._follow_rebinding(self._rebinding, call, args, results[0])
            return call

    def _follow_rebinding(
        self, rebinding: Rebinding, call: RecordedCall, args: Any, result: Any
    ) -> None:
        if rebinding.call.dropped:
            self._rebinding = None
        elif rebinding.is_update(call, args, result):
            self._rebinding = rebinding if rebinding.weights else None
            self._handlers.rebinding(not rebinding.weights)

    def _announce(self, written: Reference, name: str) -> None:
        if isinstance(written, GradientOf):
            self._handlers.gradient_write(name)
        elif isinstance(written, Parameter) or (
            isinstance(written, torch.Tensor) and written.requires_grad and written.is_leaf
        ):
            self._handlers.parameter_write(written)
        elif isinstance(written, torch.Tensor):
            self._handlers.other_write(written, name)

    def _add(
        self, function: Any, traits: _Traits, args: Any, kwargs: Any, owners: list[Reference]
    ) -> RecordedCall | None:
        recording, name = self._recording, traits.name
        if name == "grad=":
            if args[1] is None:
                return None
            self._handlers.gradient_write("assign")
            recording.note_gradient(args[0], args[1])
            call = recording.add(_assign_gradient, name, args, kwargs, call_sites.here())
            recording.note_write(call, GradientOf(args[0]))
            return call
        if name in _ALLOCATIONS and (compat.has_process_group() or _has_no_size(args)):
            # Another rank, or `set_`, may fill it unrecorded, so a replay takes it as it is.
            return None
        if getattr(function, "__module__", None) == _COLLECTIVES and _RECEIVES.match(name):
            recording.take_as_given(tensors_in(args[:1]))
        if not torch.is_grad_enabled() and self.note_custom_function():
            return None
        site = call_sites.here(3)
        if len(sys.modules) != patch_table.modules_seen:
            patch_table.notice_imports()
        for code, _ in site.stack:
            if code.co_name == compat.COMPILED_FRAME:
                # Generated code, of which we would see the allocations and miss the kernels.
                recording.gaps.add("a compiled function was not recorded")
                return None
        if owners:
            if not recording.has_training and any(isinstance(o, Parameter) for o in owners):
                return None
            if name == "data=":
                if len({(t.shape, t.dtype, t.device) for t in args}) > 1:
                    return None
                function = _assign_data
        call = recording.add(function, name, args, kwargs, site)
        for owner in owners:
            recording.note_write(call, owner)
            if not self._save(call, owner):
                # Its effect is in the tensor already, and there is no copy to start again from.
                call.function = _first_argument
        for tensor, _ in (
            call.inputs if not traits.is_pure and _UPDATES_STATISTICS.search(name) else ()
        ):
            if tensor.dim() == 1 and not tensor.requires_grad:
                self._save(call, tensor)
        if function is torch.autograd.grad:
            recording.note_differentiation(call)
            self._rebinding = None if kwargs.get("create_graph") else Rebinding(call, args, kwargs)
        elif traits.random:
            generator = kwargs.get("generator")
            recording.capture_random(call, *([generator] if generator else []))
        elif call.gradient_of is not None and name in _REDUCTIONS:
            self._handlers.gradient_reduced(call.gradient_of, kwargs.get("group"))
        return call

    def _after(self, call: RecordedCall, result: Any) -> None:
        try:
            if not call.dropped:
                self._recording.finish(call, result)
        except Exception as error:
            own_failure("a torch call could not be recorded for replay", error)

    def _save(self, call: RecordedCall, written: Reference) -> bool:
        """Keep what a write is about to destroy. False if the write cannot be run again."""
        if not isinstance(written, torch.Tensor):
            return True
        is_parameter, overwrites = isinstance(written, Parameter), call.name in _OVERWRITES
        if overwrites and not is_parameter:
            return True
        limit = _LARGEST_SAVED_PARAMETER if is_parameter else _LARGEST_SAVED
        # Such as a moving average, whose copies would double its launches.
        is_sweep = not self._recording.models and len(self._recording.saved) >= _MOST_SAVED_IN_SWEEP
        if written.numel() > limit or (is_parameter and is_sweep):
            return overwrites
        if not compat.dispatch_depth():
            return self._recording.save(call, written) or overwrites
        with patches.unobserved():  # The copy is no op of the loop's.
            return self._recording.save(call, written) or overwrites

    def note_custom_function(self) -> bool:
        """If we are inside a custom autograd function, record its `apply` in place of its ops."""
        if compat.forward_grad_enabled() or torch.is_inference_mode_enabled():
            return False
        running = custom_functions.outermost()
        if running is None:
            return False
        number, module = compat.next_sequence_nr() - 1, running.function.__module__
        if number not in self._recording.functions and not running.is_compiled_graph:
            apply: Callable[..., Any] = running.function.apply
            args: Any = running.args
            if module.startswith(("torch.nn.parallel", "torch.distributed.fsdp")):
                apply, args = _pass_through, tensors_in(args)
            site = call_sites.here(frame=running.caller)
            self._recording.add_function(number, functools.partial(_outputs_of, apply), args, site)
        return True


hide_from_dynamo(Recorder._record.__code__, callees=True)  # noqa: SLF001
hide_from_dynamo(Recorder._tested.__code__, callees=True)  # noqa: SLF001
hide_from_dynamo(Recorder._exported.__code__, callees=True)  # noqa: SLF001
hide_from_dynamo(Recorder._after.__code__, callees=True)  # noqa: SLF001
hide_from_dynamo(Recorder.__torch_function__.__code__, callees=False)


def _has_no_size(args: Any) -> bool:
    """`torch.load` and pickle make each tensor in this way."""
    return len(args) == 1 and type(args[0]) is tuple and args[0] == (0,)


def _outputs_of(apply: Callable[..., Any], /, *args: Any) -> list[torch.Tensor]:
    """Number the results as autograd does, which counts those that are not tensors too."""
    result = apply(*args)
    results = result if isinstance(result, tuple) else (result,)
    return [item if isinstance(item, torch.Tensor) else torch.zeros(()) for item in results]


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
