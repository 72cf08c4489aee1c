"""What the PyTorch examples share: scikit-learn's 8x8 digits, and a small convnet for them."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

Data = tuple[torch.Tensor, torch.Tensor]


def load() -> tuple[Data, Data]:
    """Training and validation data. They ship with scikit-learn, so nothing is downloaded."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    x, val_x, y, val_y = train_test_split(
        images, torch.tensor(digits.target), test_size=1 / 3, random_state=0
    )
    return (x, y), (val_x, val_y)


def convnet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10)
    )


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, data: Data) -> None:
    images, labels = data
    for batch in torch.randperm(len(labels)).split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    images, labels = data
    return (model(images).argmax(1) == labels).sum().item() / len(labels)
