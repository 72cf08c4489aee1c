"""LoRA under the Transformers callbacks. The ways change more of the model than its adapter."""

from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from ray import tune

from tune_policies.integrations.torch import load_best
from tune_policies.integrations.transformers import RayTrainReportCallback, TuneCheckpointCallback

from support.ways import STEPS, fail_once, resuming

INPUTS = torch.tensor([[1.0], [3.0]])
ROWS = [{"x": row, "labels": torch.zeros(1)} for row in INPUTS]


class Net(torch.nn.Module):
    """Training raises its output, which passes the goal of the evaluation on the way."""

    def __init__(self, way, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = torch.nn.Linear(1, 1)
        self.norm = torch.nn.BatchNorm1d(1) if way == "batch norm" else torch.nn.Identity()
        torch.nn.init.zeros_(self.layer.weight)
        self.start = self.layer.bias.item()

    def forward(self, x, labels=None):
        output = self.layer(self.norm(x) + 1).mean() - self.start
        return {"loss": -output if self.training else (output - 0.25).abs()}


def build(way, seed=0):
    model = peft.get_peft_model(Net(way, seed), peft.LoraConfig(r=1, target_modules=["layer"]))
    torch.nn.init.constant_(model.layer.lora_A["default"].weight, 0.1)
    model.layer.base_layer.bias.requires_grad_(way == "thawed layer")
    return model


class Failing(transformers.TrainerCallback):
    def __init__(self, config):
        self.config = config

    def on_step_begin(self, args, state, control, **kwargs):
        fail_once(self.config, state.global_step)


def make_trainer(config):
    arguments = transformers.TrainingArguments(
        str(Path(config["folder"], "output", config["way"])),
        max_steps=STEPS,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="no",
        learning_rate=0.03,
        lr_scheduler_type="constant",
        optim="sgd",
        max_grad_norm=0,
        label_names=["labels"],
        remove_unused_columns=False,
        average_tokens_across_devices=False,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model_init = partial(lambda way, trial: build(way), config["way"])
    data = {"train_dataset": ROWS * 2, "eval_dataset": ROWS}
    return transformers.Trainer(
        model_init=model_init, args=arguments, callbacks=[Failing(config)], **data
    )


def train(config):
    """In a worker of Ray Train."""
    trainer, checkpoint = make_trainer(config), resuming()
    trainer.add_callback(RayTrainReportCallback())
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint / "checkpoint"))


def search(config, **options):
    trainer = make_trainer(config)
    trainer.add_callback(TuneCheckpointCallback(trainer))
    found = trainer.hyperparameter_search(lambda _: {}, n_trials=1, backend="ray", **options)
    return tune.ResultGrid(found.run_summary)


def rescore(saved):
    way = saved.config.get("way") or Path(saved.path).parents[1].name
    load_best(saved, model := build(way))
    return model.eval()(x=INPUTS)["loss"].item()
