"""Runs the benchmarks, each beside its rivals, and prints Markdown tables."""

import argparse
import importlib

import torch

NAMES = [
    "trim",
    "pack",
    "broadcast",
    "plan",
    "coverage",
    "transport",
    "containers",
    "pace",
    "pace_model",
    "ready_made",
    "cache",
    "monitor",
    "calls",
    "training",
    "openfold",
    "gpu",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"of {', '.join([*NAMES, 'soak'])}; all but soak by default. gpu.pack, gpu.upload, "
        "gpu.loader and gpu.busy are one table each",
    )
    torch.set_num_threads(1)
    for name in parser.parse_args().names or NAMES:
        module, *table = name.split(".", 1)
        importlib.import_module(f"benchmarks.{module}").main(*table)
