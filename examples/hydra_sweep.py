"""The plugins, built by Hydra from hydra_sweep.yaml. Try the argument run.stop.patience=9."""

import hydra
from asha_optuna import train
from ray import tune

from tune_policies import ranking


@hydra.main(config_path=".", config_name="hydra_sweep", version_base=None)
def main(settings):
    results = tune.Tuner(
        train,
        param_space={"lr": tune.loguniform(0.001, 0.3)},
        tune_config=tune.TuneConfig(num_samples=settings.samples, reuse_actors=True),
        run_config=hydra.utils.instantiate(settings.run, _convert_="all"),
    ).fit()
    for saved in ranking(results):
        print(f"Kept accuracy {saved.score:.4f} with {saved.config}")


if __name__ == "__main__":
    main()
