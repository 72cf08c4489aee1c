"""Four convnets under PBT. Everything stops when one reaches 96%, and its model is in best/."""

import digits
import torch
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from tune_policies import GlobalThreshold, KeepBest, best
from tune_policies.integrations.torch import State


class Convnet(tune.Trainable):
    def setup(self, config):
        self.training, self.validation = digits.load()
        self.reset_config(config)

    def reset_config(self, config):
        self.model = digits.convnet()
        self.optimizer = torch.optim.SGD(self.model.parameters(), **config)
        self.state = State(model=self.model, optimizer=self.optimizer)
        return True

    def step(self):
        digits.train_epoch(self.model, self.optimizer, self.training)
        return {"accuracy": digits.accuracy(self.model, self.validation)}

    def save_checkpoint(self, folder):
        self.state.save(folder)

    def load_checkpoint(self, folder):
        self.state.load(folder)


def main():
    space = {"lr": tune.loguniform(0.002, 0.03), "momentum": tune.uniform(0.5, 0.9)}
    pbt = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=5,
        hyperparam_mutations=space,
        custom_explore_fn=lambda config: {**config, "momentum": min(config["momentum"], 0.95)},
    )
    results = tune.Tuner(
        Convnet,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="accuracy", mode="max", scheduler=pbt, num_samples=4, reuse_actors=True
        ),
        run_config=tune.RunConfig(
            callbacks=[KeepBest("accuracy", "max", k=3, scope="experiment")],
            stop=GlobalThreshold("accuracy", 0.96, mode="max") | {"training_iteration": 100},
            verbose=0,
        ),
    ).fit()

    winner, file = best(results), f"{results.experiment_path}/best/model.pt"
    model = digits.convnet()
    model.load_state_dict(torch.load(file, weights_only=True))
    again = digits.accuracy(model, digits.load()[1])
    print(f"\nLoaded {file}, trained with {winner.config}")
    print(f"Recorded accuracy {winner.score:.4f}, scored again {again:.4f}")
    if again != winner.score:
        raise SystemExit("The scores differ.")
    print("The scores match.")


if __name__ == "__main__":
    main()
