"""Print the tables of docs/benchmarks.md, and of the other pages that have figures of speed."""

import argparse
import os
from pathlib import Path

from tools.benchmark import depth, integers, threads
from tools.benchmark.arm_model import arm_section
from tools.benchmark.commands import commands_section, compile_section
from tools.benchmark.cspnn import cspnn_section
from tools.benchmark.halves import halves_section
from tools.benchmark.layer_times import layer_times_section
from tools.benchmark.microcontrollers import microcontrollers_section
from tools.benchmark.standard import builds_section, irregular_section, peers_section
from tools.benchmark.sweep.tables import morphology_section, relu_section, sweep_section
from tools.benchmark.sweep.tiles import tiles_section
from tools.benchmark.timing import CORES, ROUNDS
from tools.benchmark.training import training_section
from tools.benchmark.web import web_section
from tools.benchmark.whole_models import models_section

SECTIONS = {
    "peers": peers_section,
    "builds": builds_section,
    "irregular": irregular_section,
    "sweep": sweep_section,
    "tiles": tiles_section,
    "morphology": morphology_section,
    "relu": relu_section,
    "cspnn": cspnn_section,
    "halves": halves_section,
    "integers": lambda options: integers.print_tables(options.seed, ROUNDS),
    "arm": arm_section,
    "web": web_section,
    "cortex-m": microcontrollers_section,
    "compile": compile_section,
    "commands": commands_section,
    "depth": lambda _: depth.print_growth(),
    "models": models_section,
    "threads": lambda _: threads.print_tables(CORES, ROUNDS),
    "training": training_section,
    "layer-times": layer_times_section,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--seed", type=int, default=2027, help="draws the irregular layers")
    parser.add_argument("--mnist", type=Path, help="MNIST as an .npz file, for the classifiers")
    parser.add_argument("--models", nargs="+", type=Path, default=[], help="more ONNX files to time")
    options = parser.parse_args()
    for name in options.only:
        os.sched_setaffinity(0, {max(CORES)})
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
