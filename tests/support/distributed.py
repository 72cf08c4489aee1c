"""Ray Train's loops for the tests: real gloo workers, whose weights say which epoch they are of."""

import os
import threading
from pathlib import Path

import pytest
import ray.train
from ray import tune

import tune_policies

from support.trainables import note


def make_model():
    import torch

    torch.manual_seed(0)
    frozen = torch.nn.Linear(5, 5).requires_grad_(False)
    return torch.nn.Sequential(frozen, torch.nn.Linear(5, 7), torch.nn.Linear(7, 1))


def trained(epochs, model=None, optimizer=None):
    """Every rank sees the same batch, so any number of them gives what one process does."""
    import torch

    model = model or make_model()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        optimizer.zero_grad()
        model(torch.arange(10.0).reshape(2, 5)).square().mean().backward()
        optimizer.step()
    return model


def once(config, event, epoch):
    marker = Path(f"{config['trace']}.{event}")
    if config.get(event) != epoch or marker.exists():
        return False
    marker.touch()
    return True


def loop(config):
    import torch
    from torch.distributed.fsdp import fully_shard

    from tune_policies.integrations.torch import State, without_frozen

    context, model = ray.train.get_context(), make_model()
    rank, is_last = (
        context.get_world_rank(),
        context.get_world_rank() + 1 == context.get_world_size(),
    )
    model = (
        fully_shard(model)
        if config.get("fsdp")
        else torch.nn.parallel.DistributedDataParallel(model)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if config.get("fsdp"):
        with pytest.raises(TypeError, match="does not support FSDP2"):
            without_frozen(model)
    state = State(model=model if config.get("fsdp") else without_frozen(model), optimizer=optimizer)
    start = state.resume()
    note(config, f"start{rank}", start)
    for epoch in range(start + 1, len(config["curve"]) + 1):
        if is_last and once(config, "stalls_at", epoch):
            threading.Event().wait()  # The test ends this worker by killing the driver.
        trained(1, model, optimizer)
        if is_last and once(config, "raises_at", epoch):
            raise RuntimeError("a planned failure")

        def snapshot(epoch=epoch):
            write = state.snapshot()

            def counted(folder):
                note(config, f"write{rank}", epoch)
                if is_last and once(config, "dies_saving", epoch):
                    os._exit(1)
                write(folder)

            return counted

        score = config["curve"][epoch - 1] if rank == 0 else epoch % 2 * 1000  # The ranks disagree.
        wanted = tune_policies.should_save({"score": score})
        note(config, f"wanted{rank}", wanted)
        tune_policies.report({"score": score, "epoch": epoch}, snapshot=snapshot)


def train(config, loop=loop):
    from ray.train.torch import TorchTrainer

    from tune_policies.integrations import ray_train

    workers = Path(f"{config['trace']}.workers")
    count = int(workers.read_text()) if workers.exists() else 2
    run = ray_train.run_config(failure_config=ray.train.FailureConfig(config.get("retries", 0)))
    scaling = ray.train.ScalingConfig(
        num_workers=count, resources_per_worker={"CPU": config.get("cpus", 0.25)}
    )
    TorchTrainer(loop, train_loop_config=config, scaling_config=scaling, run_config=run).fit()


trainable = tune.with_resources(train, {"cpu": 0.25})


def assert_is_of_its_epoch(saved):
    import torch

    from tune_policies.integrations.torch import load_best

    load_best(saved, model := make_model())
    assert saved.iteration == saved.metrics["epoch"]
    torch.testing.assert_close(model.state_dict(), trained(saved.iteration).state_dict())
