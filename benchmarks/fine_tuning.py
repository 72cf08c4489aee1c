"""A LoRA sweep of a model shaped like all-MiniLM-L6-v2, with and without its frozen weights."""

import shutil
import statistics
import time
from contextlib import redirect_stdout
from functools import cache
from unittest import mock

import torch
from measure import table
from ray import tune
from trainables import CURVES

from tune_policies import KeepBest, Mirror, report
from tune_policies.driver import summary
from tune_policies.integrations.torch import State, without_frozen


@cache
def model_and_optimizer(small):
    """The weights are random, which costs a save the same and needs no download."""
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    tiny = {"num_hidden_layers": 1, "vocab_size": 100} if small else {"num_hidden_layers": 6}
    base = transformers.BertModel(transformers.BertConfig(**sizes, **tiny))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["query", "value"]))
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])


def state_of(small, leaves_out):
    model, optimizer = model_and_optimizer(small)
    return State(model=without_frozen(model) if leaves_out else model, optimizer=optimizer)


def take_step(small):
    model, optimizer = model_and_optimizer(small)
    optimizer.zero_grad()
    model(torch.randint(100, (16, 32))).pooler_output.square().mean().backward()
    optimizer.step()


def train(config):
    state = state_of(config["small"], config["leaves_out"])
    for score in config["curve"]:
        take_step(config["small"])
        report({"accuracy": score}, save=state.save)


def bytes_moved(scratch, small, leaves_out, files=None):
    """What the closing log says was written and uploaded."""
    curves = tune.grid_search([curve[:6] for curve in CURVES[8:12]])
    mirror = Mirror(scratch / f"mirror-{leaves_out}-{files}", files=files)
    policy = KeepBest("accuracy", "max", scope="experiment", mirror=mirror)
    with redirect_stdout(None), mock.patch.object(summary, "sizes") as sizes:
        tune.Tuner(
            train,
            param_space={"curve": curves, "small": small, "leaves_out": leaves_out},
            tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
            run_config=tune.RunConfig(storage_path=str(scratch), callbacks=[policy], verbose=0),
        ).fit()
    return sizes.call_args.args[:2]


def run(scratch, settings):
    take_step(settings.small)
    states, seconds = [state_of(settings.small, out) for out in (False, True)], ([], [])
    for _ in range(5 * settings.repeats):
        for state, times in zip(states, seconds, strict=True):
            (folder := scratch / "save").mkdir()
            started = time.perf_counter()
            state.save(folder)
            times.append(time.perf_counter() - started)
            shutil.rmtree(folder)
    contenders = {
        "the whole model": (False, None),
        "without_frozen": (True, None),
        'without_frozen, files="model.pt"': (True, "model.pt"),
    }
    figures = {
        name: [
            *(count / 1e6 for count in bytes_moved(scratch, settings.small, leaves_out, files)),
            1000 * statistics.median(seconds[leaves_out]),
        ]
        for name, (leaves_out, files) in contenders.items()
    }
    whole = figures["the whole model"]
    rows = [
        [name, *(f"{one:.1f} ({base / one:.1f})" for one, base in zip(own, whole, strict=True))]
        for name, own in figures.items()
    ]
    table(["state (and the gain)", "MB written", "MB uploaded", "ms for a save"], rows)
