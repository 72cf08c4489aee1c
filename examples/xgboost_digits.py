"""XGBoost, with this package's callback in place of Ray's. Needs the `xgboost` extra."""

import xgboost
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tune_policies import KeepBest, best
from tune_policies.integrations.xgboost import TuneReportCheckpointCallback


def load():
    x, val_x, y, val_y = train_test_split(*load_digits(return_X_y=True), random_state=0)
    return xgboost.DMatrix(x, y), xgboost.DMatrix(val_x, val_y)


def train(config):
    training, validation = load()
    xgboost.train(
        {"objective": "multi:softmax", "num_class": 10, "eval_metric": "merror", **config},
        training,
        num_boost_round=50,
        evals=[(validation, "val")],
        verbose_eval=False,
        callbacks=[TuneReportCheckpointCallback()],
    )


def main():
    results = tune.Tuner(
        train,
        param_space={"max_depth": tune.grid_search([5, 3, 1]), "eta": 0.4},
        tune_config=tune.TuneConfig(
            metric="val-merror", mode="min", scheduler=ASHAScheduler(max_t=30), reuse_actors=True
        ),
        run_config=tune.RunConfig(callbacks=[KeepBest()], verbose=0),
    ).fit()

    winner, validation = best(results), load()[1]
    booster = TuneReportCheckpointCallback.get_model(winner.checkpoint)
    again = (booster.predict(validation) != validation.get_label()).mean()
    print(f"Recorded error {winner.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
