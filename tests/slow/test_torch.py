"""`State`, its snapshots, and using several kept models together."""

import gc
from collections import Counter

import numpy as np
import pytest

from tune_policies import TopK, ranking

from support.bare_run import BareRun

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _with_torch():
    global torch, ours
    import torch

    from tune_policies.integrations import torch as ours


def make_model(fill=0.0, width=3):
    layers = [
        torch.nn.Linear(width, width),
        torch.nn.Linear(width, width),
        torch.nn.BatchNorm1d(width),
    ]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1).to(torch.bfloat16))
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.full((2,), -torch.inf))
    model.register_buffer("view", torch.arange(6.0).reshape(2, 3).T[1:])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(fill)
        model[2].num_batches_tracked.fill_(int(fill))
    return model


@pytest.mark.parametrize("fits", [True, False])
def test_a_snapshot_is_what_a_save_would_have_been(tmp_path, monkeypatch, fits):
    if not fits:
        monkeypatch.setattr("tune_policies.integrations._buffers._SMALL", 0)
        monkeypatch.setattr("tune_policies.ray_compat.worker.free_memory", lambda: 0)
    model = make_model(1, width=3 + fits)
    state = ours.State(model=model, optimizer=torch.optim.Adam(model.parameters()))
    expected, write = (
        {key: value.clone() for key, value in model.state_dict().items()},
        state.snapshot(),
    )
    with torch.no_grad():
        model[0].weight.fill_(7)
    later = state.snapshot()
    write(tmp_path)
    loaded = torch.load(tmp_path / "model.pt", weights_only=True)
    torch.testing.assert_close(loaded, expected)
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()
    assert loaded._metadata == model.state_dict()._metadata
    later(tmp_path)
    state.load(tmp_path)
    assert model[0].weight[0, 0] == 7


def test_snapshots_use_their_memory_again():
    from tune_policies.integrations._buffers import Copy

    weights, places = {"w": torch.zeros(100_000)}, set()
    gc.disable()
    try:
        for _ in range(20):
            newest = Copy(weights)  # The one before it lives until this one is made.
            places.add(newest.state["w"].data_ptr())
    finally:
        gc.enable()
    assert len(places) == 2


def test_numpy_in_any_container_loads_and_what_cannot_is_refused(tmp_path):
    def make():
        optimizer = torch.optim.SGD(make_model().parameters(), lr=np.float64(0.1))
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, np.array([2, 4]), np.float32(0.5))

    ours.State(schedule=make()).snapshot()(tmp_path)
    ours.State(schedule=(schedule := make())).load(tmp_path)
    assert schedule.milestones == Counter({2: 1, 4: 1})
    schedule.extra = range(3)
    with pytest.raises(TypeError, match=r"schedule holds builtins\.range"):
        ours.State(schedule=schedule).save(tmp_path)


@pytest.fixture
def kept(tmp_path):
    def make(*widths):
        run = BareRun(tmp_path, keep=(TopK(5),))
        for score, width in zip((1, 6, 2), widths, strict=True):
            checkpoint = run.write("a", score)
            ours.State(model=make_model(score, width)).save(tmp_path / checkpoint[0])
            run.enter(*checkpoint)
        run.close()
        return ranking(tmp_path)

    return make


def test_an_average_keeps_dtypes_and_takes_integers_from_the_best(kept):
    ranked = kept(3, 3, 3)
    expected = make_model(3).state_dict()
    expected["2.num_batches_tracked"].fill_(6)
    torch.testing.assert_close(ours.average(reversed(ranked)), expected)
    assert ours.load_best(ranked[1], model := make_model()) is ranked[1]
    assert model[0].weight[0, 0] == 2


def test_an_average_names_a_key_whose_shapes_differ(kept):
    with pytest.raises(ValueError, match=r"'0\.weight' has the shape \(3, 3\) .* and \(4, 4\)"):
        ours.average(kept(4, 3, 3))
