import keras
import numpy

from tune_policies.integrations.keras import TuneReportCheckpointCallback

from support.ways import LAG, PEAK, STEPS, fail_once, resuming

ONE = numpy.ones((1, 1), "float32")
VALIDATION = ONE, ONE * PEAK


class Script(keras.callbacks.Callback):
    """Swaps the weights in at one hook, and back at another."""

    def __init__(self, config, hooks):
        super().__init__()
        self.config, self.hooks, self.is_lagging = config, hooks, False

    def at(self, hook):
        if hook == self.hooks[self.is_lagging]:
            weight = self.model.weights[0]
            weight.assign(weight + (LAG if self.is_lagging else -LAG))
            self.is_lagging = not self.is_lagging

    def on_epoch_begin(self, epoch, logs=None):
        self.at("epoch_begin")
        fail_once(self.config, epoch)

    def on_test_begin(self, logs=None):
        self.at("test_begin")

    def on_test_end(self, logs=None):
        self.at("test_end")


def train(config):
    way, checkpoint = config["way"], resuming()
    if checkpoint:
        model = keras.saving.load_model(checkpoint / "model.keras")
    else:
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(keras.optimizers.SGD(1.0, use_ema=way == "ema", ema_momentum=0.5), "mae")
    hooks = {
        "callback before": ("test_begin", "test_end"),
        "callback after": ("test_begin", "test_end"),
        "until the next epoch": ("test_begin", "epoch_begin"),
    }.get(way, (None, None))
    callbacks = [
        TuneReportCheckpointCallback(metrics={"loss": "loss" if way == "mean" else "val_loss"})
    ]
    callbacks.insert(way == "callback after", Script(config, hooks))
    if way == "ema":
        callbacks.insert(0, keras.callbacks.SwapEMAWeights())
    start = int(model.optimizer.iterations.numpy())
    options = {"initial_epoch": start, "validation_data": VALIDATION, "callbacks": callbacks}
    model.fit(ONE, ONE * 100, epochs=STEPS, verbose=0, **options)


def rescore(saved):
    return TuneReportCheckpointCallback.get_model(saved.path).evaluate(*VALIDATION, verbose=0)
