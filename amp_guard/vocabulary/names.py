"""How ops and dtypes are spelt, in messages and in the lists that select them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

FLOAT16_MAX = 65504.0

_PREFIXES = ("torch.ops.", "aten.", "torch.nn.functional.", "torch.tensor.", "torch.", "f.")
_SHORT_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


def op_key(name: str) -> str:
    """`aten.log.default`, `aten::log`, `torch.log` and `LOG` are all `log`."""
    name = name.strip().lower().replace("::", ".")
    for namespace in ("linalg", "special", "fft"):
        name = name.replace(f"torch.{namespace}.", f"{namespace}_")
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    return name.split(".")[0]


def bare_op(name: str) -> str:
    """The arithmetic behind an op's name: `_foreach_exp_` and `exp_` are `exp`."""
    return name.removeprefix("_foreach").strip("_")


def op_matches(op: str | None, patterns: Iterable[str]) -> bool:
    """`exp` covers `exp_` and `_foreach_exp_`; `softmax` covers `_softmax`."""
    if op is None:
        return False
    key = op_key(op)
    spellings = {key, key.removesuffix("_"), bare_op(key)}
    return any(fnmatchcase(word, op_key(pattern)) for pattern in patterns for word in spellings)


def module_matches(module: str | None, patterns: Iterable[str]) -> bool:
    """A pattern covers the modules it names, and everything inside them."""
    if module is None:
        return False
    return any(fnmatchcase(module, p) or fnmatchcase(module, f"{p}.*") for p in patterns)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def short_dtype(name: str) -> str:
    return _SHORT_DTYPES.get(name, name)
