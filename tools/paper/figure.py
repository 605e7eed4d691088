"""Figure 3: a photograph after a MinP-S and a MaxP-S layer with random 16x16 kernels of four strengths."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_image

from tropc.nn.functional import tropical_conv

STRENGTHS = (1, 0.5, 0.2, 0.1)
_PANEL, _CAPTION, _GAP = (240, 160), 22, 4


def feature_maps(photograph: np.ndarray, window: str) -> np.ndarray:
    """[strength, H, W], from a uint8 [H, W, 3]."""
    kernels = torch.empty(len(STRENGTHS), 3, 16, 16).uniform_(
        -1, 1, generator=torch.Generator().manual_seed(0)
    )
    kernels *= torch.tensor(STRENGTHS).view(-1, 1, 1, 1)
    return tropical_conv(torch.tensor(photograph).permute(2, 0, 1) / 255, kernels, window=window).numpy()


def _stretched(values: np.ndarray) -> Image.Image:
    return Image.fromarray(((values - values.min()) / np.ptp(values) * 255).astype(np.uint8))


def draw(path: Path) -> None:
    photograph = load_sample_image("china.jpg")  # by danielbuechele, CC BY 2.0
    width, height = _PANEL[0] + _GAP, _PANEL[1] + _CAPTION
    sheet = Image.new("RGB", ((1 + len(STRENGTHS)) * width - _GAP, 2 * height), "white")

    def place(row: int, column: int, picture: Image.Image, caption: str) -> None:
        sheet.paste(picture.resize(_PANEL), (column * width, row * height + _CAPTION))
        ImageDraw.Draw(sheet).text((column * width, row * height + _GAP), caption, "black", font_size=14)

    for row, window in enumerate(("min", "max")):
        place(row, 0, Image.fromarray(photograph), "Input")
        for column, (strength, values) in enumerate(
            zip(STRENGTHS, feature_maps(photograph, window), strict=True), 1
        ):
            place(row, column, _stretched(values), f"{window.title()}P-S, weights within ±{strength}")
    sheet.save(path, quality=88)
