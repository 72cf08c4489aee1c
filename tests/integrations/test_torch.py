"""`State`, its snapshots, and using several kept models together."""

import gc
import os
import pickle
import random
import tempfile
from collections import Counter, OrderedDict
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tune_policies import TopK, ranking

from support import faults
from support.bare_run import BareRun

pytestmark = [
    pytest.mark.slow,
    pytest.mark.minimums,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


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


@pytest.mark.parametrize("fits,width", [(True, 4), (False, 3), (True, 1100)])
def test_a_snapshot_is_what_a_save_would_have_been(tmp_path, monkeypatch, device, fits, width):
    if not fits:
        monkeypatch.setattr("tune_policies.integrations._saving.buffers._SMALL", 0)
        monkeypatch.setattr("tune_policies.ray_compat.worker.free_memory", lambda: 0)
    model = make_model(1, width=width)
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
    torch.testing.assert_close(loaded, expected, check_device=False)
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()
    assert loaded._metadata == model.state_dict()._metadata
    later(tmp_path)
    state.load(tmp_path)
    assert model[0].weight[0, 0] == 7


def test_snapshots_use_their_memory_again(device):
    from tune_policies.integrations._saving.buffers import Copy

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


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def leaves(n):
    dense = torch.eye(4) * n
    return {
        "plain": dense,
        "float8": dense.to(torch.float8_e4m3fn),
        "half": dense.half(),
        "sparse": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "blocks": dense.to_sparse_bsr((2, 2)),
        "conjugate": (dense * 1j).conj(),
        "computed": torch.ones(2, requires_grad=True) * n,
        "parameter": torch.nn.Parameter(dense.clone()),
        "expanded": torch.tensor(float(n)).expand(3),
        "empty": torch.empty(0, 2),
        "empty double": torch.empty(0, 2, dtype=torch.float64),
        "lowest": torch.full((2,), torch.finfo(torch.float32).min),
        "quantized": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
        "array": np.arange(4, dtype=">u4").reshape(2, 2) * n,
        "no dimensions": np.array(n, "float32"),
        "texts": np.array(["a", "bc"]),
        "others": [n, 2**100, 1j, b"\0", None, {1, 2}, torch.Size([n]), torch.bfloat16],
    }


def described(value):
    if torch.is_tensor(value):
        values = value.dequantize() if value.is_quantized else value.detach().to_dense()
        kind = type(value), value.dtype, value.layout, value.requires_grad
        return kind, value.shape, values.to(torch.complex128).resolve_conj().tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), {key: described(inner) for key, inner in value.items()}
    return (type(value), *map(described, value)) if isinstance(value, list | tuple) else value


@settings(max_examples=60)
@given(st.data())
def test_what_torch_can_save_comes_back(data):
    def containers(inner):
        maps = st.dictionaries(st.sampled_from(["a", "b.c", 0]), inner, max_size=3)
        return st.lists(inner, max_size=3) | st.tuples(inner, inner) | maps | maps.map(OrderedDict)

    known = leaves(2)
    state = data.draw(st.recursive(st.sampled_from(list(known)).map(known.get), containers))
    whole = ours.State(thing=Holder(state))
    for save in (whole.save, whole.snapshot()):
        with tempfile.TemporaryDirectory() as folder:
            save(Path(folder))
            ours.State(thing=(loaded := Holder())).load(folder)
        assert described(loaded.state) == described(state)


def test_each_kind_of_tensor_is_averaged_or_named(tmp_path, said):
    def averaged(*names):
        run = BareRun(tmp_path / names[0], keep=(TopK(5),))
        for n in (1, 3):
            checkpoint = run.write("a", n)
            state = {name: leaves(n)[name] for name in names}
            ours.State(model=Holder(state)).save(run.root / checkpoint[0])
            run.enter(*checkpoint)
        run.close()
        return ours.average(ranking(run.root))

    tensors = {k: v for k, v in leaves(2).items() if torch.is_tensor(v) and not v.is_quantized}
    assert described(averaged(*tensors)) == described({k: v.detach() for k, v in tensors.items()})
    with pytest.raises(ValueError, match="'quantized' cannot be averaged"):
        averaged("quantized")
    averaged("no dimensions")
    assert "'no dimensions' is no tensor" in said()[0]


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_the_global_generators_go_on_where_they_were(tmp_path, kind):
    def draw():
        return random.gauss(0, 1), np.random.normal(), np.random.randint(99), torch.rand(1).item()

    default = np.random.get_bit_generator()
    np.random.set_bit_generator(getattr(np.random, kind)(1))
    draw()
    write, expected = ours.State().snapshot(), draw()
    write(tmp_path)
    np.random.set_bit_generator(default)
    ours.State().load(tmp_path)
    assert draw() == expected
    np.random.set_bit_generator(default)


def test_a_snapshot_in_inference_mode_does_not_spoil_the_next(tmp_path):
    state, threads = ours.State(model=(model := make_model(1, width=7))), torch.get_num_threads()
    torch.set_num_threads(2)
    with torch.inference_mode():
        state.snapshot()
    state.snapshot()(tmp_path)
    torch.set_num_threads(threads)
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), model.state_dict())


def test_a_compiled_part_leaves_no_trace_in_the_keys(tmp_path, device):
    def compiled(fill):
        model = make_model(fill)
        model[2] = torch.compile(model[2], backend="eager")
        return model

    ours.State(model=compiled(2)).save(tmp_path)
    assert list(torch.load(tmp_path / "model.pt")) == list(make_model().state_dict())
    for model in (make_model(), compiled(0)):
        ours.State(model=model).load(tmp_path)
        assert model[2].weight[0] == 2


@pytest.mark.parametrize(
    "layout", ["tutorial", "tuple", "lightning", "lightning.ckpt", "safetensors", "two"]
)
def test_the_layouts_that_people_have(tmp_path, layout):
    from safetensors.torch import save_file

    run = BareRun(tmp_path, keep=(TopK(5),))
    for score in (1, 3):
        checkpoint, model = run.write("a", score), torch.nn.Linear(1, 1)
        torch.nn.init.constant_(model.weight, score)
        weights, optimizer = model.state_dict(), torch.optim.Adam(model.parameters()).state_dict()
        trainer = {"epoch": 1, "state_dict": weights, "optimizer_states": [optimizer]}
        file, content = {
            "tutorial": (
                "checkpoint.pt",
                {"epoch": 1, "net_state_dict": weights, "optimizer_state_dict": optimizer},
            ),
            "tuple": ("model.pth", (weights, optimizer)),
            "lightning": ("checkpoint", trainer),
            "lightning.ckpt": ("checkpoint.ckpt", trainer),
            "safetensors": ("inner/model.safetensors", weights),
            "two": ("model.pt", {"model": weights, "ema": weights}),
        }[layout]
        (path := tmp_path / checkpoint[0] / file).parent.mkdir(exist_ok=True)
        (save_file if layout == "safetensors" else torch.save)(content, path)
        run.enter(*checkpoint)
    run.close()
    options = {"key": "ema"} if layout == "two" else {}
    if layout == "two":
        with pytest.raises(ValueError, match=r"key='model'; file='model\.pt', key='ema'"):
            ours.load_best(tmp_path, model)
    ours.load_best(tmp_path, model := torch.nn.Linear(1, 1), **options)
    assert (model.weight, ours.average(ranking(tmp_path), **options)["weight"]) == (3, 2)


@pytest.mark.parametrize("trick", [None, "an item is a pickle", "a path leads out", "a class"])
def test_a_sharded_folder_gives_tensors_and_runs_nothing(tmp_path, trick):
    import torch
    from torch.distributed import checkpoint

    from tune_policies.integrations.torch import load_best

    class Runs:
        def __reduce__(self):
            if trick == "a class":
                return checkpoint.FileSystemWriter, (str(tmp_path / "ran"),)
            return os.mkdir, (str(tmp_path / "ran"),)

    run, place, weight = BareRun(tmp_path / "run"), ("weight",), torch.full((1, 1), 3.0)
    path, trial, result = run.write("a", 1)
    home = run.root / path / "model.sharded"
    checkpoint.save(
        {repr(place): Runs() if trick == "an item is a pickle" else weight}, checkpoint_id=home
    )
    torch.save({"state": {"weight": None}, "places": [place]}, home / "rest.pt")
    metadata = pickle.loads((home / ".metadata").read_bytes())
    item = metadata.state_dict_metadata[repr(place)]
    item.size, item.properties = weight.size(), checkpoint.metadata.TensorProperties(weight.dtype)
    for stored in metadata.storage_data.values() if trick == "a path leads out" else ():
        stored.relative_path = str(home / stored.relative_path)
    metadata.planner_data = Runs() if trick == "a class" else None
    (home / ".metadata").write_bytes(pickle.dumps(metadata))
    run.enter(path, trial, result)
    run.close()

    model = torch.nn.Linear(1, 1, bias=False)
    with pytest.raises(pickle.UnpicklingError) if trick else nullcontext():
        load_best(run.root, model)
    assert (model.weight.item() == 3, (tmp_path / "ran").exists()) == (not trick, False)


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_no_file_is_deleted_while_it_is_mapped(tmp_path, suffix):
    """Windows refuses that delete."""
    from safetensors.torch import save_file

    file, mapped = tmp_path / f"model.{suffix}", []
    (torch.save if suffix == "pt" else save_file)(torch.nn.BatchNorm1d(4).state_dict(), file)
    run = BareRun(tmp_path / "run")
    run.save("a", 1, {file.name: file.read_bytes()})
    run.close()

    def look(event, paths):
        if event == "shutil.rmtree":
            mapped.append(f"{paths}/" in Path("/proc/self/maps").read_text())

    with faults.injected(look):
        kept = (
            ours.load_best(tmp_path / "run", torch.nn.BatchNorm1d(4)),
            ours.average(ranking(tmp_path / "run")),
        )
    assert kept and mapped and not any(mapped)
