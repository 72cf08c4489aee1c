"""Tune LoRA on all-MiniLM-L6-v2, mirror only the best adapter, and serve it with peft's loader.

It needs the `peft` extra, and downloads the model (91 MB) from Hugging Face. The data set is
generated from a few templates of requests to a shop.
"""

import argparse
import itertools
import random

import peft
import torch
import transformers
from ray import tune

from tune_policies import KeepBest, Mirror, best, report
from tune_policies.integrations.torch import State, without_frozen

REQUESTS = [
    ["where is my {}", "my {} has not arrived", "when will the {} ship", "track the {} for me"],
    ["i want my money back for the {}", "refund my {}", "can i return the {}", "take back this {}"],
    [
        "my {} is broken",
        "the {} stopped working",
        "how do i repair the {}",
        "the {} will not start",
    ],
    ["how much is the {}", "is the {} on sale", "what does a new {} cost", "price of the {}"],
]
PRODUCTS = ["phone", "kettle", "laptop", "lamp", "printer", "bicycle", "camera", "watch"]


def data_sets(base):
    """The training set and the validation set, which has a wording of each request of its own."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    def encode(wordings):
        texts, labels = zip(
            *(
                (template.format(product), label)
                for label, templates in enumerate(REQUESTS)
                for template, product in itertools.product(templates[wordings], PRODUCTS)
            ),
            strict=True,
        )
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(labels)}

    return encode(slice(3)), encode(slice(3, 4))


def base_model(base):
    return transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=len(REQUESTS)
    )


@torch.no_grad()
def loss_of(model, data):
    return model.eval()(**data).loss.item()


def train(config):
    training, validation = data_sets(config["base"])
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    model = peft.get_peft_model(base_model(config["base"]), lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], config["lr"])
    state = State(model=without_frozen(model), optimizer=optimizer)

    def save(folder):
        state.save(folder)  # A retry resumes from this.
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)  # This is served.

    for _ in range(state.resume(), 6):
        rows = random.sample(range(len(training["labels"])), len(training["labels"]))
        for batch in torch.tensor(rows).split(16):
            optimizer.zero_grad()
            model.train()(**{key: value[batch] for key, value in training.items()}).loss.backward()
            optimizer.step()
        report({"loss": loss_of(model, validation)}, save=save)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--mirror", default="served-intent", help="a folder, or an s3:// URI")
    args = parser.parse_args()

    mirror = Mirror(args.mirror, files=["adapter/*"])
    tune.Tuner(
        train,
        param_space={"base": args.base, "lr": tune.grid_search([1e-3, 5e-3])},
        run_config=tune.RunConfig(callbacks=[KeepBest("loss", "min", mirror=mirror)], verbose=0),
    ).fit()

    # The server's side needs only the mirror and the base model.
    saved = best(args.mirror)
    model = peft.PeftModel.from_pretrained(base_model(args.base), saved.download("intent-adapter"))
    again = loss_of(model, data_sets(args.base)[1])
    print(f"Recorded loss {saved.score:.4f}, scored again {again:.4f}")


if __name__ == "__main__":
    main()
