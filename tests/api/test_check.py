import functools
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from ray import tune

from tune_policies import TrainableError, check


class Job:
    def __init__(self):
        self.parent = self
        self.loader = {"name": "digits", "workers": [threading.Event()]}

    def train(self, config):
        pass

    __call__ = train


def capturing(value):
    def train(config):
        return value

    return train


def class_with(value):
    class Model(tune.Trainable):
        shared = value

    return Model


def with_data(config, data):
    pass


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: Job().train, "self.loader['workers'][0]"),
        (Job, "self.loader['workers'][0]"),
        (lambda: tune.with_resources(Job().train, {"cpu": 1}), "self.loader['workers'][0]"),
        (lambda: tune.with_parameters(capturing(Job())), "value.loader['workers'][0]"),
        (lambda: functools.partial(with_data, data=Job()), "data.loader['workers'][0]"),
        (
            lambda: tune.with_resources(class_with(Job()), {"cpu": 1}),
            "Model.shared.loader['workers'][0]",
        ),
    ],
)
@pytest.mark.any_python
def test_what_cannot_be_pickled_is_named_by_its_path(make, path):
    with pytest.raises(TrainableError) as raised:
        check(make())
    assert f"because of {path}, a threading.Event" in str(raised.value)
    assert "Create it inside" in str(raised.value)


@pytest.mark.any_python
def test_the_search_space_is_checked_too():
    with pytest.raises(TrainableError, match=r"param_space\['data'\]\[1\], a generator"):
        check(capturing(1), {"lr": tune.uniform(0, 1), "data": [1, (n for n in ())]})


@pytest.mark.any_python
def test_twelve_gigabytes_are_named_and_not_copied():
    images = np.broadcast_to(np.zeros(1, "u1"), 12 * 10**9)
    tracemalloc.start()
    with pytest.raises(TrainableError) as raised:
        check(capturing({"labels": np.zeros(9), "images": images}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "value['images'], a numpy.ndarray of 12.0 GB" in str(raised.value)
    assert "tune.with_parameters" in str(raised.value)
    assert peak < 10**7


@pytest.mark.any_python
def test_many_small_parts_are_blamed_on_what_holds_them():
    shards = [np.broadcast_to(np.zeros(1, "u1"), 10**7) for _ in range(20)]
    with pytest.raises(TrainableError, match=r"largest part is value, a list of 200\.0 MB"):
        check(capturing(shards))


@pytest.mark.slow
@pytest.mark.any_python
def test_a_view_of_a_tensor_weighs_its_whole_storage():
    import torch

    with pytest.raises(TrainableError, match=r"value, a torch\.Tensor of 400\.0 MB"):
        check(capturing(torch.empty(10**8)[:1]))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        functools.partial,
        tune.with_parameters,
        lambda f: tune.with_resources(f, {"cpu": 1}),
    ],
)
@pytest.mark.any_python
def test_a_function_must_take_config(wrap):
    def train():
        pass

    with pytest.raises(TrainableError, match=r"it is train\(\): .* Define it as train\(config\)"):
        check(wrap(train))


@pytest.mark.any_python
def test_a_missing_parameter_and_a_wrong_kind_of_trainable_are_named():
    with pytest.raises(TrainableError, match="missing a required argument: 'data'"):
        check(with_data)
    with pytest.raises(TrainableError, match=r"or a subclass of tune\.Trainable"):
        check(Job)


@pytest.mark.any_python
def test_sound_trainables_pass_and_no_ray_is_started():
    script = """
import threading, numpy, ray
from ray import tune
from tune_policies import TrainableError, check

class Careful:
    def __init__(self): self.lock = threading.Lock()
    def __getstate__(self): return {}
    def train(self, config): pass

def train(config, data): pass
def uses_global(config): return LOCK
LOCK = threading.Lock()

check(Careful().train, {"lr": tune.loguniform(1e-4, 1)})
check(tune.with_parameters(train, data=numpy.zeros(10**9, "u1")))
check("PPO")
for bad in (uses_global, tune.with_parameters(train, data=[LOCK])):
    try: check(bad)
    except TrainableError as error: print(str(error).split("because of ")[1].split(",")[0])
print(ray.is_initialized())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["LOCK", "data[0]", "False"]
