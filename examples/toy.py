"""A small recycling model, and data with the structure of OpenFold's."""

from types import SimpleNamespace

import torch
from torch import nn


class Proteins(torch.utils.data.Dataset):
    """Each cycle sees the sequence with fresh masking. The task is to place its residues."""

    def __init__(self, length=64, residues=32, cycles=4):
        self.length, self.residues, self.cycles = length, residues, cycles
        self.places = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        aatype = torch.randint(20, (self.residues,), generator=torch.Generator().manual_seed(index))
        mask = (torch.rand(8, self.residues, self.cycles) > 0.5).float()
        return {
            "aatype": aatype[:, None].repeat(1, self.cycles),
            "msa_mask": mask,
            "msa_feat": nn.functional.one_hot(aatype, 20)[None, :, :, None] * mask[:, :, None],
            "batch_idx": torch.full((self.cycles,), index),
            "gt_features": {"positions": self.places[aatype]},
        }


class OpenFoldDataset(torch.utils.data.Dataset):
    """A stand-in with the interface of OpenFold's class. It has no chains until `reroll()`.

    Each roll goes on through shuffles of the sources, so it depends on all the rolls before it.
    """

    def __init__(self, datasets, probabilities, epoch_len, generator=None, _roll_at_init=True):
        self.datasets, self.probabilities = datasets, probabilities
        self.epoch_len, self.generator = epoch_len, generator
        self._unused = [[] for _ in datasets]
        if _roll_at_init:
            self.reroll()

    def reroll(self):
        self.datapoints = [self._pick() for _ in range(self.epoch_len)]

    def _pick(self):
        source = int(torch.tensor(self.probabilities).multinomial(1, generator=self.generator))
        unused = self._unused[source]
        if not unused:
            unused += torch.randperm(len(self.datasets[source]), generator=self.generator).tolist()
        return source, unused.pop()

    def __len__(self):
        return self.epoch_len

    def __getitem__(self, index):
        source, chain = self.datapoints[index]
        return self.datasets[source][chain]


class _Config(SimpleNamespace):
    def __getitem__(self, name):
        return getattr(self, name)


class OpenFoldDataModule:
    """A stand-in with the attributes that OpenFold's class has after `setup()`."""

    def __init__(self, batch_seed=0, max_recycling_iters=3, uniform_recycling=True, num_workers=0):
        self.batch_seed = batch_seed
        self.config = _Config(
            common=_Config(max_recycling_iters=max_recycling_iters),
            train=_Config(uniform_recycling=uniform_recycling),
            eval=_Config(uniform_recycling=False),
            data_module=_Config(data_loaders=_Config(batch_size=1, num_workers=num_workers)),
        )
        chains = Proteins(50, residues=4, cycles=max_recycling_iters + 1)
        generator = torch.Generator().manual_seed(batch_seed + 1)
        self.train_dataset = OpenFoldDataset([chains], [1.0], 12, generator, _roll_at_init=False)
        self.eval_dataset = Proteins(5, residues=4, cycles=max_recycling_iters + 1)


class Recycler(nn.Module):
    """As in AlphaFold, the batch's last dimension gives the cycles, and only the last has grad."""

    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Linear(20, width)
        self.trunk = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.head = nn.Linear(width, 3)

    def forward(self, batch):
        """Returns each sample's loss."""
        cycles, state = batch["aatype"].shape[-1], 0
        for cycle in range(cycles):
            with torch.set_grad_enabled(torch.is_grad_enabled() and cycle == cycles - 1):
                rows = self.trunk(self.embed(batch["msa_feat"][..., cycle]) + state)
                state = rows.mean(dim=1, keepdim=True)
        error = self.head(state[:, 0]) - batch["gt_features"]["positions"]
        return error.square().mean(dim=(1, 2))
