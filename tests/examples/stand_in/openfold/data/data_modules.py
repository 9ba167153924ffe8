from pathlib import Path

import torch

from openfold.data import data_pipeline, feature_pipeline, mmcif_parsing
from openfold.np import protein


class OpenFoldSingleDataset(torch.utils.data.Dataset):
    is_multimer = False

    def __init__(self, folder, config, mode, alignment_index):
        self.folder, self.mode, self.alignment_index = Path(folder), mode, alignment_index
        self.files = sorted((self.folder / "structures").iterdir())
        self.data_pipeline = data_pipeline.DataPipeline(self.folder / "structures")
        self.feature_pipeline = feature_pipeline.FeaturePipeline(config)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        if file.suffix == ".pdb":
            sequence, positions = "A", protein.from_pdb_string(file.read_text(), "A")
        else:
            mmcif, errors = mmcif_parsing.parse(file_id=file.stem, mmcif_string=file.read_text())
            if mmcif is None:
                raise next(iter(errors.values()))
            chain = "B" if self.is_multimer else "A"
            sequence = mmcif.chain_to_seqres[chain]
            positions, _ = mmcif_parsing.get_atom_coords(mmcif_object=mmcif, chain_id=chain)
        alignments = (self.folder / "alignments" / file.stem, None)
        if self.alignment_index:
            alignments = (self.folder, self.alignment_index[file.stem])
        raw = self.data_pipeline.process_chain(sequence, *alignments) | {"aatype": positions}
        if self.is_multimer:
            raw |= data_pipeline.DataPipelineMultimer()._all_seq_msa_features(*alignments)
        features = self.feature_pipeline.process_features(
            raw, mode=self.mode, is_multimer=self.is_multimer
        )
        return features | {"batch_idx": torch.full(features["aatype"].shape[-1:], index)}


class OpenFoldSingleMultimerDataset(OpenFoldSingleDataset):
    is_multimer = True


class OpenFoldDataset(torch.utils.data.Dataset):
    """Each roll goes on through endless shuffles, so it depends on all the rolls before it."""

    def __init__(self, datasets, probabilities, epoch_len, generator=None, _roll_at_init=True):
        self.datasets, self.probabilities = datasets, probabilities
        self.epoch_len, self.generator, self._chains = epoch_len, generator, self._shuffles()
        if _roll_at_init:
            self.reroll()

    def _shuffles(self):
        while True:
            yield from torch.randperm(len(self.datasets[0]), generator=self.generator).tolist()

    def reroll(self):
        self.datapoints = [(0, next(self._chains)) for _ in range(self.epoch_len)]

    def __len__(self):
        return self.epoch_len

    def __getitem__(self, index):
        return self.datasets[0][self.datapoints[index][1]]


class OpenFoldDataModule:
    single_dataset = OpenFoldSingleDataset

    def __init__(self, config, folder, batch_seed=None, alignment_index=None):
        self.config, self.folder = config, folder
        self.batch_seed, self.alignment_index = batch_seed, alignment_index

    def setup(self, stage=None):
        training, self.eval_dataset = (
            self.single_dataset(self.folder, self.config, mode, self.alignment_index)
            for mode in ("train", "eval")
        )
        generator = torch.Generator().manual_seed((self.batch_seed or 0) + 1)
        self.train_dataset = OpenFoldDataset([training], [1.0], 12, generator, training.is_multimer)

    def train_dataloader(self):
        return self._gen_dataloader("train")

    def val_dataloader(self):
        return self._gen_dataloader("eval")


class OpenFoldMultimerDataModule(OpenFoldDataModule):
    single_dataset = OpenFoldSingleMultimerDataset

    def setup(self, setup=None):
        super().setup()
