"""A picture of the output plane: what each point holds, and how it answers one image."""

from os import PathLike
from typing import Any

import numpy as np
import torch

from tropc.errors import TropcError
from tropc.nn.cspnn import checks
from tropc.nn.cspnn.classifier import CSPNNClassifier
from tropc.nn.cspnn.extras import optional_module
from tropc.nn.cspnn.layer import CSPNN


def _pixels(values: torch.Tensor) -> np.ndarray:
    return values.float().numpy(force=True)


@torch.no_grad()
def draw(model: CSPNN | CSPNNClassifier, image: Any, path: str | PathLike[str] | None = None) -> Any:
    """A matplotlib figure of the image, the attuned images and their scores. Empty points are left blank."""
    layer = model.transform if isinstance(model, CSPNNClassifier) else model
    image = checks.images(image, layer.in_size).to(layer.weights[0])
    if image.ndim != 2 or not layer.occupied.any():
        raise TropcError("draw takes a model that has been attuned or fitted, and one image")
    # Without planes, a large output plane is empty but for one corner.
    height, width = (layer.occupied.nonzero().amax(0) + 1).tolist()
    points = torch.arange(layer.occupied.numel(), device=image.device).view(layer.out_size)[:height, :width]
    scores, templates = layer.scores(image, points), layer.basis(points)
    templates = templates.where(layer.occupied[:height, :width, None, None], torch.nan)
    mosaic = (
        (templates if layer.semiring == "linear" else -templates).transpose(1, 2).flatten(2).flatten(0, 1)
    )
    y, x = divmod(int(scores.argmax()), width)

    figure = optional_module("matplotlib.figure").Figure(figsize=(10, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(1, 2, 2))
    left.set(title="Input", xticks=[], yticks=[])
    left.imshow(_pixels(image), cmap="gray_r")
    plane = {"extent": (-0.5, width - 0.5, height - 0.5, -0.5), "aspect": "auto"}
    middle.imshow(_pixels(mosaic), cmap="gray_r", **plane)
    figure.colorbar(right.imshow(_pixels(scores), cmap="viridis", **plane))
    for axes, title in ((middle, "Attuned images"), (right, f"Scores, highest at y = {y}, x = {x}")):
        axes.set(title=title, xlabel="x", ylabel="y")
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.plot(x + 0.5 * np.array([-1, 1, 1, -1, -1]), y + 0.5 * np.array([-1, -1, 1, 1, -1]), "r")
    if path is not None:
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise TropcError(f"cannot write the picture {path}: {error}") from error
    return figure
