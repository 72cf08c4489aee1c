import math
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from ray import cloudpickle

from tune_policies.core.rules.identity import Identities


class NoRepr:
    def __init__(self, value):
        self.value, self.me = value, self


class LongRepr(NoRepr):
    def __repr__(self):
        return "x" * 300 + str(self.value)


def made_class(value):
    class Local:
        def get(self):
            return value

    return Local


MAKERS = {
    "closure": lambda n: lambda x: x * n,
    "code": lambda n: [lambda x: x, lambda x: -x][n],
    "default": lambda n: lambda x, n=n: x,
    "partial": lambda n: partial(max, n),
    "no repr": NoRepr,
    "long repr": LongRepr,
    "method": lambda n: NoRepr(n).__init__,
    "class": made_class,
    "instance of a local class": lambda n: made_class(n)(),
    "large array": lambda n: np.arange(5000) * (np.arange(5000) != 2500 + n),
    "long list": lambda n: [0] * 2000 + [n],
    "frame": lambda n: pd.DataFrame({"a": [0] * 500 + [n] + [0] * 500}),
    "set": lambda n: {"a", "b", "c", n},
    "nan": lambda n: [math.nan, n],
    "secret": lambda n: f"s3://key:secret{n}@bucket",
    "huge int": lambda n: 10**5000 + n,
}


def identity(value):
    return Identities().of({"fold": 0, "nested": {"value": value}}, ["fold"])


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.any_python
def test_configs_are_the_same_exactly_when_their_values_are(kind):
    make = MAKERS[kind]
    assert identity(make(0)) == identity(make(0))
    assert identity(make(0)).folds["fold"].group != identity(make(1)).folds["fold"].group


@pytest.mark.any_python
def test_another_process_gives_the_same_identity():
    values = [make(0) for make in MAKERS.values()]
    script = (
        "import pickle, sys; from tune_policies.core.rules.identity import Identities;"
        "print(*(Identities().of({'v': v}).config for v in pickle.load(sys.stdin.buffer)))"
    )
    cloudpickle.register_pickle_by_value(module := sys.modules[__name__])
    pickled = cloudpickle.dumps(values)
    cloudpickle.unregister_pickle_by_value(module)
    run = partial(subprocess.run, [sys.executable, "-c", script], capture_output=True, check=True)
    first, second = (run(input=pickled).stdout.split() for _ in range(2))
    assert first == second
    assert len(set(first)) == len(values)


@pytest.mark.any_python
def test_order_and_numpys_types_do_not_count():
    plain, other = {"a": 1, "b": [0.5]}, {"b": (np.float64(0.5),), "a": np.int64(1)}
    assert Identities().of(plain) == Identities().of(other)


@pytest.mark.any_python
def test_a_shared_object_that_changes_splits_no_group():
    identities, shared = Identities(), NoRepr(0)
    first = identities.of({"model": shared, "data": {"fold": 0}}, ["data/fold"]).folds["data/fold"]
    shared.value = 1
    second = identities.of({"model": shared, "data": {"fold": 1}}, ["data/fold"]).folds["data/fold"]
    assert first.group == second.group
    assert first.value != second.value
