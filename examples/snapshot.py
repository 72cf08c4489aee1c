"""Copy each new best in memory and delay its write, so that only the lasting ones are written."""

import digits
import torch
from ray import tune

from tune_policies import KeepBest
from tune_policies.integrations.torch import State, load_best


class Net(tune.Trainable):
    def setup(self, config):
        self.training, self.validation = digits.load()
        self.model = digits.convnet()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=config["lr"], momentum=0.8)
        self.state = State(model=self.model, optimizer=self.optimizer)

    def step(self):
        digits.train_epoch(self.model, self.optimizer, self.training)
        return {"accuracy": digits.accuracy(self.model, self.validation)}

    def save_checkpoint(self, folder):
        self.state.save(folder)

    def load_checkpoint(self, folder):
        self.state.load(folder)

    def snapshot_checkpoint(self):
        return self.state.snapshot()


def main():
    results = tune.Tuner(
        Net,
        param_space={"lr": tune.grid_search([0.01, 0.05])},
        run_config=tune.RunConfig(
            callbacks=[KeepBest("accuracy", "max", hold_seconds=60)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            stop={"training_iteration": 20},
            verbose=0,
        ),
    ).fit()

    model = digits.convnet()
    saved = load_best(results, model)
    again = digits.accuracy(model, digits.load()[1])
    print(f"Recorded accuracy {saved.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
