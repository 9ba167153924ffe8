"""Runs the Python blocks of each page, in order, on two ranks. And the demo."""

import contextlib
import copy
import functools
import re
import runpy

import pytest
import torch

import ddpsync
from examples import toy
from tests.helpers import ROOT, assert_same, everyone, is_unanimous, joined, python

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
two_cpu_ranks = pytest.mark.ranks(2, backends=["gloo"])


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder, monkeypatch):
    """Yields the page's names after each block."""
    names = {"__name__": "page"}
    monkeypatch.chdir(folder)
    for block in blocks(page):
        exec(compile(block, page, "exec"), names)
        yield names


@contextlib.contextmanager
def on_cpus():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        yield monkeypatch


@two_cpu_ranks
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and "recipes" not in page])
def test_examples_run(process, tmp_path, page):
    with on_cpus() as monkeypatch:
        assert len(list(run_page(page, tmp_path, monkeypatch))) == len(blocks(page))


@two_cpu_ranks
def test_the_recipes_do_what_they_say(process, tmp_path):
    pytest.importorskip("lightning")
    with on_cpus() as monkeypatch:
        *_, names = run_page("docs/recipes.md", tmp_path, monkeypatch)

    assert is_unanimous(names["coins"]) and set(names["coins"]) == {True, False}
    assert torch.load(tmp_path / "last.pt", weights_only=True)["loader"]["epoch"] == 1
    assert set(joined(everyone(names["seen"]))) == set(range(40))

    snapshots = names["snapshots"]
    expected = torch.stack([(names["network"](x) - y).abs().mean() for x, y in snapshots])
    torch.testing.assert_close(names["errors"], expected)

    validated_on = [batch[0].tolist() for batch in joined(everyone(names["validated_on"]))]
    assert validated_on == [names["featurize"](chain).tolist() for chain in ("8uvw_A", "9xyz_A")]

    assert len(set(joined(everyone(names["shifts"])))) == 16


@contextlib.contextmanager
def openfold_recipe():
    """Yields the stand-in data module, with the recipe pasted after it."""
    (recipe,) = (block for block in blocks("docs/recipes.md") if "_gen_dataloader" in block)
    names = runpy.run_path(str(ROOT / "examples" / "toy.py"))
    exec(compile(recipe, "docs/recipes.md", "exec"), names)
    with on_cpus():
        yield names["OpenFoldDataModule"]


def chains_and_cycles(batches):
    return [(int(batch["batch_idx"][0, 0]), batch["aatype"].shape[-1]) for batch in batches]


def fit_like_openfold(module, folder, checkpoint=None):
    """Returns the batches of four epochs. As in OpenFold, each epoch builds its loader anew."""
    import lightning

    batches = []

    class Folding(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = toy.Recycler()

        def train_dataloader(self):
            return module._gen_dataloader("train")

        def training_step(self, batch):
            batches.append(copy.deepcopy(batch))
            return self.model(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    save = functools.partial(lightning.pytorch.callbacks.ModelCheckpoint, folder, save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[] if checkpoint else [save("{step}", every_n_train_steps=7), save("{epoch}")],
        enable_checkpointing=not checkpoint,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Folding(), ckpt_path=checkpoint and folder / checkpoint)
    return batches


@two_cpu_ranks
@pytest.mark.parametrize("workers", [0, 1])
def test_the_openfold_recipe_resumes_exactly(process, tmp_path, workers):
    pytest.importorskip("lightning")
    with openfold_recipe() as module:
        whole = fit_like_openfold(module(num_workers=workers), tmp_path)
        for checkpoint, done in [("step=14.ckpt", 14), ("epoch=1.ckpt", 12)]:
            rest = fit_like_openfold(module(num_workers=workers), tmp_path, checkpoint)
            assert_same(rest, whole[done:])

        unpatched, expected = module().train_dataset, []
    for _ in range(4):
        unpatched.reroll()
        expected += [chain for _, chain in unpatched.datapoints[process.rank :: 2]]
    chains, cycles = zip(*chains_and_cycles(whole), strict=True)
    assert list(chains) == expected
    assert is_unanimous(cycles) and len({cycles[at : at + 6] for at in range(0, 24, 6)}) == 4


@two_cpu_ranks
def test_the_openfold_recipe_goes_back_to_an_earlier_epoch(process):
    with openfold_recipe() as module:
        loader = module()._gen_dataloader("train")
        epochs = [list(loader)]
        state = loader.state_dict()
        epochs += [list(loader), list(loader)]
        loader.load_state_dict(state)
        assert_same(list(loader), epochs[1])


@two_cpu_ranks
def test_the_openfold_recipe_takes_its_cycles_from_the_config(process):
    def cycles(stage, **config):
        with openfold_recipe() as module:
            loader = module(max_recycling_iters=20, **config)._gen_dataloader(stage)
            return {count for _, count in chains_and_cycles(loader)}

    assert cycles("eval") == cycles("train", uniform_recycling=False) == {21}
    drawn = cycles("train")
    assert len(drawn) > 1 and 4 < max(drawn) <= 21


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in ddpsync.__all__ if name not in reference] == []


def test_the_demo_learns():
    output = python(
        "-m", "examples.demo", "--steps=40", "--width=32", cwd=ROOT, CUDA_VISIBLE_DEVICES=""
    ).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\d\S+)", output)]
    assert losses[2] < losses[0] and re.search(r"\nindependent .*\nshared ", output)
