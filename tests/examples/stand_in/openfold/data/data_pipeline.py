import json
from pathlib import Path

import numpy as np

from openfold import parses
from openfold.data import mmcif_parsing


def _read(name, alignment_dir, alignment_index):
    """A chain has a folder of its own, or stretches of a database file."""
    parses[name] += 1
    if alignment_index is None:
        return json.loads(Path(alignment_dir, name).read_text())
    start, size = next(place for file, *place in alignment_index["files"] if file == name)
    return json.loads(Path(alignment_dir, alignment_index["db"]).read_text()[start : start + size])


class DataPipeline:
    def __init__(self, template_mmcif_dir):
        self.template_mmcif_dir = template_mmcif_dir

    def _process_msa_feats(self, alignment_dir, input_sequence=None, alignment_index=None):
        return {"msa": np.array(_read("msa", alignment_dir, alignment_index), np.int32)}

    def _parse_template_hit_files(self, alignment_dir, input_sequence, alignment_index=None):
        return {"hits": _read("hits", alignment_dir, alignment_index)}

    def process_chain(self, sequence, alignment_dir, alignment_index):
        hits = self._parse_template_hit_files(
            alignment_dir=alignment_dir, input_sequence=sequence, alignment_index=alignment_index
        )
        chosen = np.random.choice(hits["hits"])
        text = Path(self.template_mmcif_dir, f"{chosen}.cif").read_text()
        mmcif = mmcif_parsing.parse(file_id=chosen, mmcif_string=text).mmcif_object
        template, _ = mmcif_parsing.get_atom_coords(
            mmcif_object=mmcif, chain_id="A", _zero_center_positions=True
        )
        msa = self._process_msa_feats(alignment_dir, sequence, alignment_index)
        return msa | {"template": template}


class DataPipelineMultimer:
    @staticmethod
    def _all_seq_msa_features(alignment_dir, alignment_index):
        return {"msa_all_seq": np.array(_read("uniprot", alignment_dir, alignment_index), np.int32)}
