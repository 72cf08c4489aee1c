import numpy
import xgboost

from tune_policies.integrations.xgboost import TuneReportCheckpointCallback

X = numpy.random.default_rng(0).normal(size=(200, 3))
NOISY = X[:, 0] + numpy.random.default_rng(1).normal(size=200) * 2
FOLDS = [(list(range(100)), list(range(100, 200))), (list(range(100, 200)), list(range(100)))]


class StopsAt(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        return epoch == 1


def train(config):
    way, data = config["way"], xgboost.DMatrix(X, NOISY)
    settings = {"eta": 0.3, "nthread": 1, "booster": "dart" if way == "dart" else "gbtree"}
    callbacks = [TuneReportCheckpointCallback({"loss": "test-rmse"})]
    if way == "cv":
        xgboost.cv(settings, data, 12, 2, folds=FOLDS, callbacks=callbacks)
        return
    before = {
        "early stopping": [xgboost.callback.EarlyStopping(2, save_best=True)],
        "stopped at its best": [StopsAt()],
    }.get(way, [])
    evals = [(xgboost.DMatrix(X, X[:, 0]), "test")]
    xgboost.train(settings, data, 12, evals=evals, callbacks=before + callbacks, verbose_eval=False)


def rmse(booster, rows, labels):
    return numpy.sqrt(numpy.mean((booster.predict(xgboost.DMatrix(X[rows])) - labels[rows]) ** 2))


def rescore(saved):
    model = TuneReportCheckpointCallback.get_model(saved.checkpoint)
    if saved.config["way"] == "cv":
        return numpy.mean(
            [rmse(one, rows, NOISY) for one, (_, rows) in zip(model, FOLDS, strict=True)]
        )
    assert model.num_boosted_rounds() == saved.iteration
    return rmse(model, slice(None), X[:, 0])
