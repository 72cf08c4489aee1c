"""Two trials, each with two DDP workers that write only the checkpoints that are kept."""

import digits
import ray.train.torch
import torch
from ray import tune
from ray.train.torch import TorchTrainer

from tune_policies import KeepBest, report
from tune_policies.integrations import ray_train
from tune_policies.integrations.torch import State, load_best

WORKERS = 2


def loop(config):
    (images, labels), validation = digits.load()
    rank, size = ray.train.get_context().get_world_rank(), len(labels) // WORKERS
    shard = images[rank * size :][:size], labels[rank * size :][:size]
    model = ray.train.torch.prepare_model(digits.convnet())
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.8)
    state = State(model=model, optimizer=optimizer)
    for _ in range(state.resume(), 10):
        digits.train_epoch(model, optimizer, shard)
        report({"accuracy": digits.accuracy(model.module, validation)}, snapshot=state.snapshot)


def train(config):
    scaling = ray.train.ScalingConfig(num_workers=WORKERS, resources_per_worker={"CPU": 0.5})
    run = ray_train.run_config()
    TorchTrainer(loop, train_loop_config=config, scaling_config=scaling, run_config=run).fit()


def main():
    policy = KeepBest("accuracy", "max", scope="experiment", hold_seconds=60)
    results = tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([0.01, 0.05])},
        # A trial and its workers take two CPUs. A second trial could leave its workers none.
        tune_config=tune.TuneConfig(max_concurrent_trials=1),
        run_config=tune.RunConfig(callbacks=[policy], verbose=0),
    ).fit()

    model = digits.convnet()
    saved = load_best(results, model)
    again = digits.accuracy(model, digits.load()[1])
    print(f"Recorded accuracy {saved.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
