"""Gives OpenFold ddpsync's loader, and caches what it parses on disk.

Copy this file beside `train_openfold.py`, call `install` after that script's imports, and train
with `--seed`. It serves the monomer and the multimer presets. docs/openfold.md explains it.
"""

import functools
import hashlib
import inspect
import os
from pathlib import Path

import torch
from openfold.data import (
    data_modules,
    data_pipeline,
    feature_pipeline,
    input_pipeline,
    input_pipeline_multimer,
    mmcif_parsing,
)
from openfold.np import protein

import ddpsync


def install(cache_path, max_bytes=2**40):
    """Changes OpenFold's classes in this process. Returns the cache in `cache_path/openfold`."""
    cache = ddpsync.SharedCache("openfold", max_bytes, path=cache_path)
    use_the_loader()
    build_only_kept_cycles()
    cache_alignments(cache)
    cache_structures(cache)
    return cache


def use_the_loader():
    data_modules.OpenFoldDataset.set_epoch = set_epoch
    data_modules.OpenFoldDataModule._gen_dataloader = get_loader

    @patch(data_modules.OpenFoldMultimerDataModule, "setup")
    def _(original, self, stage=None):  # Lightning passes `stage=`, which OpenFold has misnamed
        original(self, stage)


def set_epoch(self, epoch):
    """Chooses the epoch's chains, by rerolling once for each epoch up to this one."""
    if epoch < getattr(self, "rolled_for", float("inf")):
        generator = torch.Generator().manual_seed(self.generator.initial_seed())
        self.__init__(self.datasets, self.probabilities, self.epoch_len, generator)  # rolls once
        self.rolled_for = 0
    for _ in range(epoch - self.rolled_for):
        self.reroll()
    self.rolled_for = epoch


def get_loader(self, stage):
    """OpenFold asks again in each epoch. It gets the same loader, which has looked ahead."""
    if self.batch_seed is None:
        raise ValueError("Pass --seed, which decides the chains, the counts and the noise.")
    dataset, loaders = getattr(self, f"{stage}_dataset"), vars(self).setdefault("loaders", {})
    if stage not in loaders or loaders[stage].dataset is not dataset:
        most = self.config.common.max_recycling_iters
        least = 0 if self.config[stage].uniform_recycling else most
        counts = {"no_recycling_iters": ddpsync.Uniform(least, most)}
        options = self.config.data_module.data_loaders
        loaders[stage] = ddpsync.Loader(
            dataset,
            batch_size=options.batch_size,
            num_workers=options.num_workers,
            spec=ddpsync.Spec(counts, seed=self.batch_seed),
            training=stage == "train",
            seed=self.batch_seed,
            prefetch_next_epoch=stage == "train",
        )
    return loaders[stage]


def patch(owner, name):
    """Replaces a function of OpenFold's by one that gets the original as its first argument."""
    original = getattr(owner, name)

    def replace(function):
        @functools.wraps(original)
        def replacement(*args, **kwargs):
            return function(original, *args, **kwargs)

        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(replacement) if is_static else replacement)

    return replace


def build_only_kept_cycles():
    @patch(feature_pipeline.FeaturePipeline, "process_features")
    def _(original, self, raw_features, *args, **kwargs):
        count = ddpsync.current_properties(default={})
        return original(self, {**raw_features, **count}, *args, **kwargs)

    def stack_cycles(build, cycles):
        """The cycles are still the last dimension, but each is one block, which copies faster."""
        built = [build(cycle) for cycle in cycles]
        return {key: torch.stack([each[key] for each in built]).movedim(0, -1) for key in built[0]}

    input_pipeline.map_fn = input_pipeline_multimer.map_fn = stack_cycles


def cache_alignments(cache):
    """Caches the arrays of a chain's alignments and the list of all its template hits."""

    def cached(original, *args, **kwargs):
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        folder, index = Path(arguments["alignment_dir"]), arguments.get("alignment_index")
        files = [folder / index["db"]] if index else folder.iterdir()
        stamps = [
            (file.name, (status := file.stat()).st_size, status.st_mtime_ns) for file in files
        ]
        source = (os.path.realpath(folder), stamps, index and index["files"])
        key = (original.__name__, source, arguments.get("input_sequence"))
        return cache.get(key, lambda: original(*args, **kwargs))

    patch(data_pipeline.DataPipeline, "_process_msa_feats")(cached)
    patch(data_pipeline.DataPipeline, "_parse_template_hit_files")(cached)
    patch(data_pipeline.DataPipelineMultimer, "_all_seq_msa_features")(cached)


def cache_structures(cache):
    """Caches the atoms of each chain, be it a target or a template, by the text of its file."""

    @patch(mmcif_parsing, "parse")
    def _(original, *, file_id, mmcif_string, **options):
        parse = functools.partial(original, file_id=file_id, mmcif_string=mmcif_string, **options)

        def summarize():
            mmcif = parse().mmcif_object
            return mmcif and (mmcif.header, mmcif.chain_to_seqres)

        digest = digest_of(mmcif_string)
        if summary := cache.get(("mmcif", digest), summarize):
            return mmcif_parsing.ParsingResult(LazyMmcif(file_id, *summary, digest, parse), {})
        return parse()  # for its errors

    @patch(mmcif_parsing, "get_atom_coords")
    def _(original, mmcif_object, chain_id, _zero_center_positions=False):
        arguments = (chain_id, _zero_center_positions)
        key = ("atoms", mmcif_object.digest, *arguments)
        return cache.get(key, lambda: original(mmcif_object, *arguments))

    @patch(protein, "from_pdb_string")
    def _(original, pdb_str, chain_id=None):
        return cache.get(("pdb", digest_of(pdb_str), chain_id), lambda: original(pdb_str, chain_id))


class LazyMmcif:
    """Stands in for a parsed file, and parses it only if asked for more than the cache holds."""

    def __init__(self, file_id, header, chain_to_seqres, digest, parse):
        self.file_id, self.header, self.chain_to_seqres = file_id, header, chain_to_seqres
        self.digest, self._parse = digest, functools.cache(parse)

    def __getattr__(self, name):
        return getattr(self._parse().mmcif_object, name)


def digest_of(text):
    return hashlib.sha256(text.encode()).digest()
