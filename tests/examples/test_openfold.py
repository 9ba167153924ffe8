"""examples/openfold_loader.py, against the stand-in for OpenFold that lies beside this file."""

import contextlib
import copy
import functools
import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ddpsync
from benchmarks import openfold as benchmark
from tests.helpers import COUNT, ROOT, assert_same, everyone, is_unanimous, seed_everything

CHAINS = 7
two_cpu_ranks = pytest.mark.ranks(2, backends=["gloo"])
both_presets = pytest.mark.parametrize("multimer", [False, True], ids=["monomer", "multimer"])


@pytest.fixture
def data(tmp_path):
    """Holds each chain's alignments twice: in a folder, and in one database with an index."""
    (tmp_path / "structures").mkdir()
    database, index = "", {}
    for chain in range(CHAINS):
        atoms = {"A": [chain, 1, chain**2], "B": [chain, 2, 3]}
        (tmp_path / f"structures/{chain}.{'cif' if chain else 'pdb'}").write_text(json.dumps(atoms))
        (folder := tmp_path / f"alignments/{chain}").mkdir(parents=True)
        index[str(chain)] = {"db": "all.db", "files": []}
        files = {"msa": [[chain, 0, 0]], "uniprot": [[0, chain, 0]], "hits": ["1", "2", "3"]}
        for name, content in files.items():
            (folder / name).write_text(text := json.dumps(content))
            index[str(chain)]["files"].append([name, len(database), len(text)])
            database += text
    (tmp_path / "all.db").write_text(database)
    (tmp_path / "index.json").write_text(json.dumps(index))
    return tmp_path


class Config(SimpleNamespace):
    def __getitem__(self, name):
        return getattr(self, name)


@contextlib.contextmanager
def job(data, multimer=False, *, example=True, workers=0, most=3, uniform=True, **options):
    """Yields the data module of a newly imported stand-in."""
    config = Config(
        common=Config(max_recycling_iters=most),
        train=Config(uniform_recycling=uniform),
        eval=Config(uniform_recycling=False),
        data_module=Config(data_loaders=Config(batch_size=1, num_workers=workers)),
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.syspath_prepend(Path(__file__).parent / "stand_in")
        try:
            modules = importlib.import_module("openfold.data.data_modules")
            if example:
                runpy.run_path(ROOT / "examples/openfold_loader.py")["install"](data / "cache")
            kind = modules.OpenFoldMultimerDataModule if multimer else modules.OpenFoldDataModule
            module = kind(config, data, **{"batch_seed": 0} | options)
            module.setup()
            yield module
        finally:
            for name in [name for name in sys.modules if name.split(".")[0] == "openfold"]:
                del sys.modules[name]


def seeded_samples(module):
    seed_everything(0)
    return [module.eval_dataset[chain] for chain in 4 * [*range(CHAINS)]]


@both_presets
@pytest.mark.parametrize("indexed", [False, True])
def test_equal_seeds_give_openfolds_features_and_a_new_job_parses_nothing(data, multimer, indexed):
    options = {
        "alignment_index": json.loads((data / "index.json").read_text()) if indexed else None
    }
    with job(data, multimer, example=False, **options) as module:
        expected = seeded_samples(module)
    assert len({sample["template"].max().item() for sample in expected[::CHAINS]}) > 1
    for is_warm in (False, True):
        with job(data, multimer, **options) as module:
            assert_same(seeded_samples(module), expected)
            parses = sys.modules["openfold"].parses
            assert (parses["msa"], parses.total() == 0) == (0 if is_warm else CHAINS, is_warm)


def test_changed_files_are_parsed_again(data):
    with job(data) as module:
        seeded_samples(module)
        (data / "alignments/4/msa").write_text("[[10, 20, 30]]")
        (data / "structures/4.cif").write_text('{"A": [5, 6, 7]}')
        (data / "structures/5.cif").write_text("not a structure")
        sample = module.eval_dataset[4]
        assert (sample["msa"].max(), sample["aatype"].max()) == (30, 7)
        for _ in range(2):
            with pytest.raises(json.JSONDecodeError):
                module.eval_dataset[5]


@both_presets
def test_only_the_kept_cycles_are_built(data, multimer):
    with job(data, multimer) as module:
        pipeline, loader = module.eval_dataset.feature_pipeline, module.train_dataloader()
        module.train_dataset.datasets[0].feature_pipeline = pipeline
        for batch in loader:
            kept = int(batch[COUNT][0, 0]) + 1
            leaves = [leaf for name, leaf in batch.items() if name != "gt_features"]
            assert {leaf.shape[-1] for leaf in leaves} == {kept} == {pipeline.cycles_built}
            pipeline.cycles_built = 0


def test_each_epoch_gets_the_loader_that_has_looked_ahead(data):
    with job(data, multimer=True) as module:
        loader = module.train_dataloader()
        assert isinstance(loader, ddpsync.Loader) and module.train_dataloader() is loader
        module.setup(stage="fit")  # as Lightning does
        assert module.train_dataloader().dataset is module.train_dataset
    with job(data, batch_seed=None) as module, pytest.raises(ValueError, match="--seed"):
        module.train_dataloader()


@mock.patch.dict(os.environ)  # Lightning removes WORLD_SIZE, which later tests need
def fit_like_openfold(module, folder, checkpoint=None):
    """Returns the training batches of four epochs. As in OpenFold, each asks for a loader anew."""
    import lightning

    batches = []

    class Folding(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def train_dataloader(self):
            return module.train_dataloader()

        def val_dataloader(self):
            return module.val_dataloader()

        def training_step(self, batch):
            batches.append(copy.deepcopy(batch))
            return self.weight * batch["bert_mask"].mean()

        def validation_step(self, batch):
            assert batch["aatype"].shape[-1] == 4

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    save = functools.partial(lightning.pytorch.callbacks.ModelCheckpoint, folder, save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        num_sanity_val_steps=0,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[] if checkpoint else [save("{step}", every_n_train_steps=7), save("{epoch}")],
        enable_checkpointing=not checkpoint,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Folding(), ckpt_path=checkpoint and folder / checkpoint)
    return batches


@two_cpu_ranks
@pytest.mark.parametrize(("multimer", "workers"), [(False, 0), (False, 2), (True, 1)])
def test_a_run_resumes_exactly(process, data, multimer, workers):
    pytest.importorskip("lightning")
    with job(data, multimer, workers=workers) as module:
        whole = fit_like_openfold(module, data)
    for checkpoint, done in [("step=14.ckpt", 14), ("epoch=1.ckpt", 12)]:
        with job(data, multimer, workers=workers) as module:
            assert_same(fit_like_openfold(module, data, checkpoint), whole[done:])

    with job(data, example=False) as module:
        expected = []
        for _ in range(4):
            module.train_dataset.reroll()
            expected += [chain for _, chain in module.train_dataset.datapoints[process.rank :: 2]]
    assert [int(batch["batch_idx"][0, 0]) for batch in whole] == expected
    cycles = tuple(batch["aatype"].shape[-1] for batch in whole)
    assert is_unanimous(cycles) and len({cycles[at : at + 6] for at in range(0, 24, 6)}) == 4
    assert len(set(everyone(whole[0]["bert_mask"].sum().item()))) == 2


@two_cpu_ranks
@pytest.mark.parametrize("workers", [0, 1])
def test_it_goes_back_to_an_earlier_epoch(process, data, workers):
    with job(data, workers=workers) as module:
        loader = module.train_dataloader()
        epochs = [list(loader)]
        state = loader.state_dict()
        epochs += [list(loader), list(loader)]
        loader.load_state_dict(state)
        assert_same(list(loader), epochs[1])


@two_cpu_ranks
def test_the_cycles_come_from_the_config(process, data):
    def cycles(stage, **config):
        with job(data, most=20, **config) as module:
            return {batch["aatype"].shape[-1] for batch in module._gen_dataloader(stage)}

    assert cycles("eval") == cycles("train", uniform=False) == {21}
    drawn = cycles("train")
    assert len(drawn) > 1 and 4 < max(drawn) <= 21


def test_the_benchmark_says_how_to_name_a_checkout(monkeypatch, capsys):
    monkeypatch.delenv("OPENFOLD", raising=False)
    benchmark.main()
    assert "OPENFOLD=path/to/openfold python -m benchmarks openfold" in capsys.readouterr().out
