"""Runs the Python blocks of each page, in order, on two ranks. And the demo."""

import contextlib
import re

import pytest
import torch

import ddpsync
from tests.helpers import ROOT, everyone, is_unanimous, joined, python, torchrun

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
two_cpu_ranks = pytest.mark.ranks(2, backends=["gloo"])


def blocks(page, language="python"):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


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

    assert names["losses"].shape == (21,) and is_unanimous(names["losses"].tolist())

    unbroken = names["make_loader"]()
    epochs = [batch["batch_idx"][0, 0].item() for _ in range(2) for batch in unbroken]
    assert names["resumed"] == epochs[3:]

    assert is_unanimous(names["coins"]) and set(names["coins"]) == {True, False}
    assert set(joined(everyone(names["seen"]))) == set(range(40))

    assert len(set(joined(everyone(names["shifts"])))) == 16


@pytest.mark.parametrize("dropped", "+-", ids=["before", "after"])
def test_the_readmes_script_trains(tmp_path, dropped):
    (diff,) = blocks("README.md", "diff")
    script = tmp_path / "train.py"
    script.write_text("\n".join(line[1:] for line in diff.splitlines() if line[:1] != dropped))
    assert len(re.findall(r"epoch 1: loss \d", torchrun(script).stdout)) == 2


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in ddpsync.__all__ if name not in reference] == []


def test_the_demo_learns():
    output = python(
        "-m", "examples.demo", "--steps=40", "--width=32", cwd=ROOT, CUDA_VISIBLE_DEVICES=""
    ).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\d\S+)", output)]
    assert losses[2] < losses[0] and re.search(r"\nindependent .*\nshared ", output)
