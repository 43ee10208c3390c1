"""Takes and sets the states of torch's, NumPy's and Python's random generators."""

import pickle
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from amp_guard.hooks.hiding import hidden
from amp_guard.hooks.model_tree import walk

GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.SeedSequence,
)


def is_generator(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom)


def host_state() -> tuple[Any, Any]:
    """Return the states of Python's and NumPy's global generators, which takes about 80 µs."""
    return random.getstate(), np.random.get_state(legacy=False)


def has_drawn_on_host(before: tuple[Any, Any]) -> bool:
    python, numpy = host_state()
    return python != before[0] or pickle.dumps(numpy) != pickle.dumps(before[1])


def state_bytes(state: Any) -> bytes:
    """Not a pickle of the whole, which changes with NumPy's version."""
    if isinstance(state, dict):
        return b"".join(map(state_bytes, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else pickle.dumps(state, 4)


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.SeedSequence):
        return generator.state
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        # Setting a CUDA generator, even to its own state, makes cuDNN reseed its RNN dropout.
        with hidden():
            if not torch.equal(generator.get_state(), state):
                generator.set_state(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.SeedSequence):
        np.random.SeedSequence.__init__(generator, **state)  # Its count of children is read-only.
    else:
        generator.setstate(state)


class RandomState(NamedTuple):
    """Where every global generator stands. Taking it does not sync a device."""

    generators: list[Any]
    states: list[Any]
    host: tuple[Any, Any] | None
    """Python's and NumPy's, where they were asked."""

    @classmethod
    def capture(cls, *own: Any, host: bool = True) -> "RandomState":
        """Take the global generators' states, and those of the user's `own`."""
        generators = [torch.default_generator, *torch.cuda.default_generators]
        states = list(map(torch.Generator.get_state, generators))
        if own:
            generators += own
            states += map(state_of, own)
        return tuple.__new__(cls, (generators, states, host_state() if host else None))

    def restore(self) -> None:
        for generator, state in zip(self.generators, self.states, strict=True):
            set_state(generator, state)
        if self.host is not None:
            random.setstate(self.host[0])
            np.random.set_state(self.host[1])


def hidden_random_state(models: Iterable[nn.Module]) -> str | None:
    """Return why running these models again would change the rest of a run, if it would."""
    for part in (part for model in models for part in walk(model)):
        drops = isinstance(part, nn.RNNBase) and part.dropout and part.num_layers > 1
        if drops and torch.backends.cudnn.enabled and any(p.is_cuda for p in part.parameters()):
            kind = type(part).__name__
            return f"cuDNN keeps the random state of {kind}'s dropout where it cannot be put back"
    return None
