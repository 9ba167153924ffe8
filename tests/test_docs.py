"""Runs the Python blocks of each page, in order, on two ranks. And the demo."""

import contextlib
import re

import pytest
import torch

import ddpsync
from tests.helpers import ROOT, everyone, is_unanimous, joined, python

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

    training, validation = (
        list(names["openfold_loader"](names["Proteins"](16), stage)) for stage in ("train", "eval")
    )
    cycles = [batch["aatype"].shape[-1] for batch in training]
    assert is_unanimous(cycles) and len(set(cycles)) > 1
    assert {batch["aatype"].shape[-1] for batch in validation} == {4}

    assert is_unanimous(names["coins"]) and set(names["coins"]) == {True, False}
    assert torch.load(tmp_path / "last.pt", weights_only=True)["loader"]["epoch"] == 1
    assert set(joined(everyone(names["seen"]))) == set(range(40))

    snapshots = names["snapshots"]
    expected = torch.stack([(names["network"](x) - y).abs().mean() for x, y in snapshots])
    torch.testing.assert_close(names["errors"], expected)


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in ddpsync.__all__ if name not in reference] == []


def test_the_demo_learns():
    output = python(
        "-m", "examples.demo", "--steps=40", "--width=32", cwd=ROOT, CUDA_VISIBLE_DEVICES=""
    ).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\d\S+)", output)]
    assert losses[2] < losses[0] and re.search(r"\nindependent .*\nshared ", output)
