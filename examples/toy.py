"""A small recycling model, and data with the structure of OpenFold's."""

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
