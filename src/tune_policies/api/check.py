"""Finding, before Ray starts, what would kill a sweep before any callback runs."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ray.tune import Trainable

from tune_policies.api.captures import Weight, culprit, weigh
from tune_policies.errors import TrainableError
from tune_policies.ray_compat import trainables
from tune_policies.text import cause, printable, size

_SIZE_LIMIT = 10**8  # Ray refuses to ship a larger function or class.


def check(trainable: object, param_space: Mapping[str, Any] | None = None) -> None:
    """Raise `TrainableError`, naming the culprit and the fix, if Tune could not ship `trainable`.

    It looks for something that cannot be pickled, for too much captured data, and for a function
    that takes no `config`. It starts no Ray, runs no training and copies no array.

    Example:
        check(train, param_space)
        tune.Tuner(train, param_space=param_space).fit()
    """
    # A string is a registered name, as in RLlib, and has nothing to check.
    if not isinstance(trainable, str):
        _check_call(trainable)
        _check_captures("The trainable", "", trainable)
    if param_space is not None:
        _check_captures("The search space", "param_space", param_space)


def _check_call(trainable: object) -> None:
    if isinstance(trainable, type) and issubclass(trainable, Trainable):
        return
    if isinstance(trainable, type | Trainable) or not callable(trainable):
        raise TrainableError(
            "The trainable must be a function, or a subclass of tune.Trainable (the class, not an "
            f"instance); got {trainable!r:.80}."
        )
    function, keywords = trainables.unwrap(trainable)
    try:
        signature = inspect.signature(function)
        signature.bind({}, **dict.fromkeys(keywords))
    except ValueError:
        return  # A built-in function may have no signature to read.
    except TypeError as error:
        name = _name(function)
        raise TrainableError(
            f"Tune calls {name} with one argument, config, but it is {name}{signature}: {error}. "
            f"Define it as {name}(config), and pass anything else by keyword with "
            f"tune.with_parameters({name}, data=data)."
        ) from None


def _name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _check_captures(subject: str, root: str, value: object) -> None:
    weight = weigh(value)
    for path, part, its_weight in _parts(root, value, weight):
        if its_weight.error is not None:
            path, found, _ = culprit(path, part, lambda weight: weight.error is not None)
            raise TrainableError(
                printable(
                    f"{subject} cannot be pickled because of {path or 'itself'}, a "
                    f"{_kind(found)} ({cause(its_weight.error)}). Create it inside the function "
                    "or in setup(), or leave it out in its owner's __getstate__."
                )
            )
    if weight.bytes > _SIZE_LIMIT:
        path, found, held = culprit(root, value, lambda part: part.bytes > weight.bytes / 2)
        raise TrainableError(
            printable(
                f"{subject} captures {size(weight.bytes)}, and Ray ships at most "
                f"{size(_SIZE_LIMIT)}. The largest part is {path}, a {_kind(found)} of "
                f"{size(held.bytes)}. Pass it with tune.with_parameters(trainable, data=...), "
                "or load it inside the trainable."
            )
        )


def _parts(root: str, value: object, weight: Weight) -> Iterator[tuple[str, object, Weight]]:
    yield root, value, weight
    # These travel through the object store: they may be large, but must still pickle.
    for name, parameter in weight.parameters.items():
        yield name, parameter, weigh(parameter)


def _kind(value: object) -> str:
    kind = type(value)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"
