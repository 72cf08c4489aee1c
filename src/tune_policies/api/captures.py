"""Finding what pickling an object would take along, how large that is, and by which path it is
reached.

`check.py` uses this.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

import ray
from ray import cloudpickle

from tune_policies.ray_compat import trainables

# A path stops at an object of these libraries, since the user cannot change what is inside it.
_OPAQUE = {
    "_thread", "asyncio", "concurrent", "logging", "multiprocessing", "pandas", "queue", "socket",
    "sqlite3", "threading",
}  # fmt: skip
_LARGE = 4096
_ATOMS = (type(None), bool, int, float)


@dataclass
class Weight:
    bytes: int = 0
    error: Exception | None = None
    # The values that `tune.with_parameters` passes.
    parameters: dict[str, Any] = field(default_factory=dict)

    def write(self, data: Any) -> None:
        self.bytes += memoryview(data).nbytes


def _buffer(value: Any) -> tuple[int, int] | None:
    """The identity and size of the memory that an array holds, if `value` is one."""
    if isinstance(value, bytes | bytearray | str):
        return (id(value), len(value)) if len(value) > _LARGE else None
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        return id(value), value.nbytes
    if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
        storage = value.untyped_storage()  # A view takes all of its storage along.
        return storage.data_ptr(), storage.nbytes()
    return None


def weigh(value: object, without: Collection[int] = ()) -> Weight:
    """Pickle the value as Ray would, but only count the bytes.

    Arrays are counted and not copied.
    """
    weight, counted = Weight(), {}

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, inner: Any) -> int | None:
            if type(inner) in _ATOMS:
                return None
            if id(inner) in without or isinstance(inner, ray.ObjectRef):
                return 0
            if (parameters := trainables.stored_parameters(inner)) is not None:
                weight.parameters.update(parameters)
                return 0
            if (buffer := _buffer(inner)) is None:
                return None
            if buffer[0] not in counted:
                # Keep the object alive, so that Python does not reuse its id.
                counted[buffer[0]] = inner
                weight.bytes += buffer[1]
            return 0

    try:
        pickler: Any = Pickler
        pickler(weight, protocol=5).dump(value)
    except Exception as error:
        weight.error = error
    return weight


def culprit(
    path: str, value: object, guilty: Callable[[Weight], bool]
) -> tuple[str, object, Weight]:
    """Follow the parts for which `guilty` is true down to the innermost.

    Returns its path, the part and its weight. If no part of the top object is guilty, the heaviest
    is followed.
    """
    above, weight = {id(value): value}, weigh(value)
    while type(value).__module__.partition(".")[0] not in _OPAQUE:
        heaviest = None
        for inner_path, inner in _parts(path, value):
            if id(inner) in above or type(inner) in _ATOMS:
                continue
            found = (inner_path, inner, weigh(inner, above))
            if guilty(found[2]):
                break
            if heaviest is None or found[2].bytes > heaviest[2].bytes:
                heaviest = found
        else:
            if path or heaviest is None or weight.error is not None:
                break
            found = heaviest
        path, value, weight = found
        above[id(value)] = value
    return path, value, weight


def _parts(path: str, value: Any) -> Iterator[tuple[str, object]]:
    """What `value` refers to, each under the name by which the user's code knows it."""
    if isinstance(value, MethodType):
        yield path or "self", value.__self__
        yield path, value.__func__
    elif isinstance(value, FunctionType):
        is_wrapper = (value.__module__ or "").startswith("ray.")
        yield from ((path if is_wrapper else name, inner) for name, inner in _variables(value))
    elif isinstance(value, functools.partial):
        yield path, value.func
        yield from ((f"{path or 'partial'}.args[{i}]", arg) for i, arg in enumerate(value.args))
        yield from value.keywords.items()
    elif isinstance(value, type):
        for name, inner in vars(value).items():
            inner = getattr(inner, "__func__", inner)
            if isinstance(inner, FunctionType):
                yield path, inner
            elif not name.startswith(("__", "_abc_")):
                yield f"{value.__name__}.{name}", inner
        yield from ((path, base) for base in value.__bases__)
    elif isinstance(value, Mapping):
        yield from ((f"{path}[{key!r}]", inner) for key, inner in value.items())
    elif isinstance(value, Collection) and type(value).__module__ in ("builtins", "collections"):
        if not isinstance(value, str | bytes | bytearray):
            yield from ((f"{path}[{index}]", inner) for index, inner in enumerate(value))
    else:
        yield from ((f"{path or 'self'}.{name}", inner) for name, inner in _state(value).items())
        yield "", type(value)


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents
    for name in _names(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        yield name, parameter.default
    yield from vars(function).items()


def _names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _state(value: Any) -> Mapping[str, object]:
    """The attributes that pickle would store."""
    with suppress(Exception):
        state = value.__reduce_ex__(2)[2] if _buffer(value) is None else {}
        # The second part has the values of `__slots__`.
        parts = state if isinstance(state, tuple) else (state,)
        return {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}
    return getattr(value, "__dict__", {})
