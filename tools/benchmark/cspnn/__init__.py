"""The tables of docs/cspnn.md."""

import argparse

import torch

from tools.benchmark.cspnn import mnist, speed


def cspnn_section(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    speed.without_planes()
    speed.with_planes()
    speed.sizes(options.seed)
    if options.mnist:
        mnist.accuracy(options.mnist)
