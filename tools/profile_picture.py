"""Draw docs/profile.png: the top of `tropc profile --html` for the paper's networks in fp32 and int8.

It needs Chromium. The networks are untrained, and calibrated on random images.
"""

import argparse
import contextlib
import subprocess
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageChops

import tropc
from tropc.nn.models import IMAGES, NETWORKS, paper_network

_WINDOW, _SCALE, _MARGIN = "1280,1200", 1.5, 24
_ONLY_THE_COMPARISON = "<style>section:not(#side-by-side), details, footer { display: none }</style>"


def _compile_networks() -> list[str]:
    """Into the current folder, since the page labels a bundle with its path."""
    torch.manual_seed(0)
    images, bundles = torch.rand(64, *IMAGES["CIFAR-10"]), []
    for name in NETWORKS:
        tropc.export(paper_network(name), (images[:1],), "net.onnx")
        for precision, samples in (("fp32", None), ("int8", images.numpy())):
            bundles.append(f"{name} {precision}")
            tropc.compile("net.onnx", output=bundles[-1], precision=precision, calibrate=samples)
    return bundles


def _screenshot(page: Path) -> Image.Image:
    page.write_text(page.read_text().replace("</head>", f"{_ONLY_THE_COMPARISON}</head>"))
    options = [
        "--headless",
        "--no-sandbox",
        "--hide-scrollbars",
        f"--user-data-dir={page.parent / 'browser'}",
    ]
    options += [f"--window-size={_WINDOW}", f"--force-device-scale-factor={_SCALE}"]
    shot = page.with_suffix(".png")
    subprocess.run(
        ["chromium", *options, f"--screenshot={shot}", page.as_uri()], check=True, capture_output=True
    )
    image = Image.open(shot).convert("RGB")
    content = ImageChops.difference(image, Image.new("RGB", image.size, image.getpixel((0, 0)))).getbbox()
    assert content
    return image.crop((0, 0, image.width, content[3] + _MARGIN))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.profile_picture", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/profile.png")
    output = parser.parse_args().output.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tropc.profile(_compile_networks(), instructions=False, html="profile.html")
        _screenshot(Path(folder, "profile.html")).save(output, optimize=True)


if __name__ == "__main__":
    main()
