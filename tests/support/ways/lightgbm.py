import lightgbm
import numpy
from packaging.version import Version

from tune_policies.integrations.lightgbm import TuneReportCheckpointCallback

X = numpy.random.default_rng(0).normal(size=(200, 3))
NOISY = X[:, 0] + numpy.random.default_rng(1).normal(size=200) * 2
FOLDS = [(numpy.arange(100), numpy.arange(100, 200)), (numpy.arange(100, 200), numpy.arange(100))]


def train(config):
    way, data = config["way"], lightgbm.Dataset(X, NOISY)
    settings = {"learning_rate": 0.3, "metric": "rmse", "min_data_in_leaf": 2, "num_threads": 1}
    settings |= {"verbose": -1, "boosting": "dart" if way == "dart" else "gbdt"}
    callbacks = [TuneReportCheckpointCallback({"loss": "valid-rmse"})]
    if way == "cv":
        is_old = Version(lightgbm.__version__) < Version("4.6")
        mean = "cv_agg-valid rmse-mean" if is_old else "valid-rmse-mean"
        callbacks = [TuneReportCheckpointCallback({"loss": mean})]
        lightgbm.cv(settings, data, 12, FOLDS, callbacks=callbacks)
        return
    if way == "early stopping":
        callbacks.insert(0, lightgbm.early_stopping(2))
    lightgbm.train(
        settings, data, 12, [data.create_valid(X, X[:, 0])], ["valid"], callbacks=callbacks
    )


def rmse(booster, rows, labels):
    return numpy.sqrt(numpy.mean((booster.predict(X[rows]) - labels[rows]) ** 2))


def rescore(saved):
    model = TuneReportCheckpointCallback.get_model(saved)
    if saved.config["way"] == "cv":
        pairs = zip(model.boosters, FOLDS, strict=True)
        return numpy.mean([rmse(one, rows, NOISY) for one, (_, rows) in pairs])
    return rmse(model, slice(None), X[:, 0])
