"""Whole programs, since what matters is what they import and when."""

import pytest

from tests.helpers import python, refused
from tests.integrations.lightning_package import PACKAGE, lightning

PROGRAM = f"""
import sys, torch
import {PACKAGE} as lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1, bias=False), []

    def train_dataloader(self):
        if sys.argv[1] == "without":
            return torch.utils.data.DataLoader(range(4))
        import ddpsync
        return ddpsync.Loader(range(4))

    def training_step(self, batch):
        self.seen.append(batch.item())
        return self.layer.weight.sum()

    def on_train_end(self):
        if self.trainer.is_global_zero:
            print(self.seen, "ddpsync" in sys.modules, flush=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, **eval(sys.argv[2]))
    trainer.fit(Module(), ckpt_path=sys.argv[3] or None)
    trainer.save_checkpoint("last.ckpt")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return lambda *arguments: (
        python("program.py", *arguments, cwd=tmp_path, MASTER_ADDR="127.0.0.1").stdout
    )


def test_a_program_without_ddpsync_does_not_import_it(run):
    assert run("without", {"max_steps": 2}, "") == "[0, 1] False\n"


def test_a_program_that_imports_it_late_resumes_exactly(run):
    assert run("with", {"max_steps": 6}, "") == "[0, 1, 2, 3, 0, 1] True\n"
    assert run("with", {"max_steps": 9}, "last.ckpt") == "[2, 3, 0] True\n"


def test_the_callback_reaches_spawned_ranks(run):
    assert (
        run("with", {"max_steps": 3, "devices": 2, "strategy": "ddp_spawn"}, "")
        == "[0, 2, 0] True\n"
    )


@pytest.mark.filterwarnings("ignore")
def test_an_old_version_is_refused_only_with_a_loader(monkeypatch):
    names = {"__name__": "program"}
    exec(PROGRAM, names)
    monkeypatch.setattr(f"{PACKAGE.partition('.')[0]}.__version__", "2.1.4")

    def fit(kind):
        monkeypatch.setattr("sys.argv", ["", kind])
        lightning.Trainer(accelerator="cpu", barebones=True, max_steps=1).fit(names["Module"]())

    fit("without")
    with refused("needs Lightning 2.2 or later, and this is 2.1.4"):
        fit("with")
