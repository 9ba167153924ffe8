"""The OpenFold example beside OpenFold's own loader, on a real checkout and its test data."""

import hashlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

import ddpsync
from benchmarks.tools import compared, table

HOW = """
### OpenFold

Skipped. Install OpenFold's dependencies, and name its checkout:

    OPENFOLD=path/to/openfold python -m benchmarks openfold"""
UNTIMED = 2  # batches
BUILT = multiprocessing.RawArray("q", 2)  # the samples and cycles that any job has built


class Case(NamedTuple):
    name: str
    preset: str
    has_templates: bool
    own_batches: int  # OpenFold's loader does the same work for any count, so it needs fewer
    our_batches: int


CASES = [
    Case("6KWC without templates", "initial_training", False, 8, 16),
    Case("6KWC with four templates", "initial_training", True, 8, 16),
    Case("Multimer 2Q2K, 21 cycles", "model_1_multimer", False, 2, 8),
]


def lay_out(checkout, case, folder):
    """Makes a training set of one sample, and returns the data module's arguments."""
    tests, alignments = checkout / "tests/test_data", folder / "alignments"
    arguments = {"template_mmcif_dir": tests / "mmcifs", "train_alignment_dir": alignments}
    without_hits = shutil.ignore_patterns("hmm_output.sto", "*.hhr")
    if "multimer" in case.preset:
        for chain in ("2q2k_A", "2q2k_B"):
            shutil.copytree(tests / "alignments" / chain, alignments / chain, ignore=without_hits)
        listing = tests / "train_mmcifs_cache.json"
        return arguments | {
            "train_data_dir": tests / "mmcifs",
            "train_mmcif_data_cache_path": listing,
        }

    monomer, chain = checkout / "examples/monomer", alignments / "6kwc_A"
    shutil.copytree(monomer / "alignments/6KWC_1", chain, ignore=without_hits)
    shutil.copy(next(monomer.glob("sample_predictions/*_unrelaxed.pdb")), folder / "6kwc.pdb")
    if case.has_templates:  # the checkout has the structures of these hits, and not of 6KWC's own
        head, *hits = re.split(r"(?m)^(?=No \d)", (tests / "alignments/pdb70_hits.hhr").read_text())
        present = [hit for hit in hits if (tests / f"mmcifs/{hit_code(hit)}.cif").exists()]
        (chain / "hits.hhr").write_text("".join([head, *present]))
    sequence = (monomer / "fasta_dir/6kwc.fasta").read_text().split()[-1]
    listing = folder / "chains.json"
    listing.write_text(json.dumps({"6kwc_A": {"seq": sequence, "resolution": 2.0}}))
    return arguments | {"train_data_dir": folder, "train_chain_data_cache_path": listing}


def hit_code(hit):
    return hit.partition(">")[2][:4].lower()


def fair_seed(most, batches):
    """A seed whose timed counts have at least their expected mean, and hardly more."""
    first = UNTIMED + 2  # the worker is two batches ahead, and may end a few further ahead
    for seed in itertools.count():
        spec = ddpsync.Spec({"no_recycling_iters": ddpsync.Uniform(0, most)}, seed=seed)
        counts = [spec.draw(first + step)["no_recycling_iters"] for step in range(batches + 4)]
        means = [statistics.mean(counts[: batches + further]) for further in range(5)]
        if all(0 <= mean - most / 2 <= 0.04 * most for mean in means):
            return seed


def set_up(case, arguments, cache_path, **train_config):
    """Returns the data module, with the example installed if there is a `cache_path`."""
    from openfold.config import model_config
    from openfold.data import data_modules, feature_pipeline, mmcif_parsing

    parse, build = mmcif_parsing.parse, feature_pipeline.np_example_to_features

    def build_and_count(**given):
        parse.cache_clear()  # its last 16 parses would hold all of our files and none of the PDB's
        features = build(**given)
        BUILT[:] = BUILT[0] + 1, BUILT[1] + features["aatype"].shape[-1]
        return features

    feature_pipeline.np_example_to_features = build_and_count
    if cache_path:
        from examples import openfold_loader

        openfold_loader.install(cache_path)
    config = model_config(case.preset, train=True).data
    config.data_module.data_loaders.num_workers = 1
    config.train.update(train_config)
    multimer = "multimer" in case.preset
    module = (
        data_modules.OpenFoldMultimerDataModule if multimer else data_modules.OpenFoldDataModule
    )(
        config=config,
        max_template_date="2021-10-10",
        batch_seed=fair_seed(config.common.max_recycling_iters, case.our_batches),
        train_epoch_len=100,
        **{name: str(path) for name, path in arguments.items()},
    )
    module.setup()
    return module


def sample_digest(*setting, **train_config):
    """Of all features of the sample, under fixed seeds."""
    dataset = set_up(*setting, **train_config).train_dataset.datasets[0]
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1)
    sample, digest = dataset[0], hashlib.sha256()
    for name, leaf in [*sample.pop("gt_features", {}).items(), *sample.items()]:
        digest.update(f"{name} {leaf.dtype} {leaf.shape}".encode())
        digest.update(leaf.contiguous().numpy())
    return digest.digest()


def cpu_seconds_when_idle():
    """Of this process and its workers, once those have finished looking ahead."""

    workers, before = psutil.Process().children(recursive=True), -1
    while True:
        is_busy = any(worker.status() == psutil.STATUS_RUNNING for worker in workers)
        now = sum(sum(worker.cpu_times()[:4]) for worker in workers)
        if now == before and not is_busy:
            return now + time.process_time()
        before = now
        time.sleep(0.25)


def measure(case, arguments, cache_path):
    """Returns the CPU seconds and the cycles of a batch. Batches that were read ahead count too."""
    batches = iter(set_up(case, arguments, cache_path).train_dataloader())
    totals = []
    for count in (UNTIMED, case.our_batches if cache_path else case.own_batches):
        for _ in range(count):
            next(batches)
        totals.append([cpu_seconds_when_idle(), *BUILT])
    seconds, samples, cycles = np.diff(totals, axis=0)[0]
    return seconds / samples, cycles / samples


def in_new_job(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as job:
        return job.submit(function, *arguments, **options).result()


def row(checkout, case):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = lay_out(checkout, case, folder)
        own, ours = (case, arguments, None), (case, arguments, folder / "cache")
        expected, cold, warm = (in_new_job(sample_digest, *each) for each in (own, ours, ours))
        assert expected == cold == warm, f"{case.name}: the example changes OpenFold's features"
        if case.has_templates:  # the choice is random, so a warm cache has met them all
            in_new_job(sample_digest, *ours, max_template_hits=20)
        (slow, _), (fast, cycles) = (in_new_job(measure, *each) for each in (own, ours))
    label = {"sample": case.name, "cycles kept": f"{cycles:.1f}"}
    return compared(label, {"ddpsync": fast, "OpenFold": slow})


def main():
    if not (checkout := os.environ.get("OPENFOLD")):
        return print(HOW)
    if not Path(checkout, "tests/test_data").is_dir():
        sys.exit(f"OPENFOLD={checkout} has no tests/test_data. Name a checkout of OpenFold.")
    sys.path.insert(0, checkout)
    import openfold.data.data_modules  # noqa: F401  once, for all jobs

    logging.disable(logging.WARNING)
    rows = (row(Path(checkout), case) for case in CASES)
    table("OpenFold's pipeline: CPU time a batch, with a warm cache in a new job", rows)
    logging.disable(logging.NOTSET)
