"""How every network is trained. The settings were chosen on the validation split."""

from collections.abc import Iterator

import torch
from torch import nn

from tools.paper.data import CIFAR, MNIST, Split
from tropc.nn import TropicalConv2d

EPOCHS = {MNIST: 30, CIFAR: 60}
_BATCH = 256
_TROPICAL_RATE, _ORDINARY_RATE = 0.008, 0.05
_WARM_UP = 0.1


@torch.no_grad()
def _centre_features(model: nn.Sequential, images: torch.Tensor) -> None:
    for depth in (1, 2):
        model[depth - 1].get_parameter("bias").sub_(model[:depth](images).mean((0, 2, 3)))


def train(model: nn.Sequential, split: Split, epochs: int, *, mirror: bool) -> Iterator[int]:
    """Yields after each epoch. With `mirror`, every other batch is flipped left to right."""
    images, labels = torch.from_numpy(split.images), torch.from_numpy(split.labels)
    _centre_features(model, images[torch.randperm(len(images))[: 4 * _BATCH]])
    layers = [model.get_submodule(name) for name in ("conv1", "conv2", "dense")]
    rates = [_TROPICAL_RATE if isinstance(layer, TropicalConv2d) else _ORDINARY_RATE for layer in layers]
    optimizer = torch.optim.Adam([{"params": layer.parameters()} for layer in layers], fused=True)
    batches = max(1, len(images) // _BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rates, epochs * batches, pct_start=_WARM_UP, cycle_momentum=False
    )
    for epoch in range(epochs):
        for step, batch in enumerate(torch.randperm(len(images)).split(_BATCH)[:batches]):
            x = images.index_select(0, batch)
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(x.flip(3) if mirror and step % 2 else x), labels[batch]
            ).backward()
            optimizer.step()
            schedule.step()
        yield epoch
