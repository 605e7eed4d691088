"""A classifier that is one CSPNN: each subclass has an output point, and the best match names the class."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from tropc.errors import TropcError
from tropc.nn import arguments
from tropc.nn.arguments import Sizes
from tropc.nn.cspnn import checks
from tropc.nn.cspnn.decomposition import Filter, unit_norm
from tropc.nn.cspnn.extras import optional_module
from tropc.nn.cspnn.layer import CSPNN

_TEMPLATES = ("kmeans", "given")
_SEEDS = 2**32  # that scikit-learn takes


def _centres(images: Tensor, count: int, semiring: str, seed: int) -> Tensor:
    """The images are first freed of what the score ignores: their scale, or in tropical form their level."""
    rows = (unit_norm(images) if semiring == "linear" else images - images.mean((1, 2), True)).flatten(1)
    kmeans = optional_module("sklearn.cluster").KMeans(count, n_init=1, random_state=seed)
    centres = kmeans.fit(rows.float().numpy(force=True)).cluster_centers_
    return images.new_tensor(centres).unflatten(1, images.shape[1:])


class CSPNNClassifier(nn.Module):
    """From images, [..., *in_size], to a score for each class, [..., classes]: that of its best subclass.

    With the ordering "columns" each class fills a column of the output plane, and with "rows" a row.
    """

    points: Tensor  # [classes, subclasses], each y * width + x

    def __init__(
        self,
        in_size: Sizes,
        classes: int,
        subclasses: int = 1,
        *,
        semiring: str = "linear",
        ordering: str = "columns",
    ) -> None:
        super().__init__()
        self.classes = arguments.count("classes", classes)
        self.subclasses = arguments.count("subclasses", subclasses)
        out_size = (classes, subclasses) if ordering == "rows" else (subclasses, classes)
        self.transform = CSPNN(in_size, out_size, planes=True, semiring=semiring, ordering=ordering)
        y, x = self.transform.places().T
        self.register_buffer("points", (y * out_size[1] + x).reshape(classes, subclasses))

    def forward(self, input: Tensor) -> Tensor:
        return self.transform.scores(input, self.points).amax(-1)

    def fit(
        self,
        images: Any,
        labels: Any,
        *,
        templates: str = "kmeans",
        filter: str | Filter = "rms",
        seed: int = 0,
        terms: int | None = None,
    ) -> Self:
        """Start afresh, with each class's k-means centres as its subclasses, or with its `"given"` images.

        A class with no more images than subclasses is attuned to those, and its other points stay empty.
        In the linear form a blank image matches nothing, and is left out. `terms` is as in `CSPNN.attune`.
        """
        arguments.choice("templates", templates, _TEMPLATES)
        seed = int(checks.indices(seed, (), _SEEDS, f"seed must be an integer from 0 to {_SEEDS - 1}"))
        images = checks.images(images, self.transform.in_size)
        expected = f"labels must be an integer from 0 to {self.classes - 1} for each image"
        labels = checks.indices(labels, images.shape[:-2], self.classes, expected).to(images.device)
        usable = images.bool().flatten(-2).any(-1) | (self.transform.semiring != "linear")
        if not usable.any():
            raise TropcError("fit needs at least one image, and in the linear form one that is not all zeros")
        chosen, points = [], []
        for label, numbers in enumerate(self.points):
            own = images[(labels == label) & usable].double()
            if len(own) > self.subclasses:
                if templates == "given":
                    raise TropcError(
                        f"class {label} has {len(own)} images and {self.subclasses} subclasses; "
                        "give fewer images, raise subclasses, or use templates='kmeans'"
                    )
                own = _centres(own, self.subclasses, self.transform.semiring, seed)
            chosen.append(own)
            points.append(torch.stack(torch.unravel_index(numbers[: len(own)], self.transform.out_size), 1))
        fresh = copy.deepcopy(self.transform)  # so that a refusal leaves the classifier as it was
        fresh.clear()
        fresh.attune(torch.cat(chosen), torch.cat(points), filter=filter, terms=terms)
        self.transform.load_state_dict(fresh.state_dict())
        return self

    @torch.no_grad()
    def predict(self, images: Any) -> Tensor:
        """The class of each image."""
        if not self.transform.occupied.any():
            raise TropcError("the classifier has no templates; call fit first")
        given = checks.images(images, self.transform.in_size)
        images = given.to(self.transform.weights[0])
        best = self(images).max(-1)
        vanished = given.bool().flatten(-2).any(-1).to(images.device) & ~images.bool().flatten(-2).any(-1)
        if vanished.any() or not best.values.isfinite().all():
            raise TropcError(f"the images' values are too large or too small for {images.dtype}; scale them")
        return best.indices
