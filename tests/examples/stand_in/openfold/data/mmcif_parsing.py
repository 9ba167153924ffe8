import json
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from openfold import parses


class ParsingResult(NamedTuple):
    mmcif_object: Any
    errors: dict


def parse(*, file_id, mmcif_string, catch_all_errors=True):
    parses["mmcif"] += 1
    try:
        chains = json.loads(mmcif_string)
    except ValueError as error:
        return ParsingResult(None, {(file_id, ""): error})
    sequences = {chain: len(atoms) * chain for chain, atoms in chains.items()}
    mmcif = SimpleNamespace(file_id=file_id, header={}, structure=chains, chain_to_seqres=sequences)
    return ParsingResult(mmcif, {})


def get_atom_coords(mmcif_object, chain_id, _zero_center_positions=False):
    positions = np.array(mmcif_object.structure[chain_id], np.float32)
    return positions - _zero_center_positions * positions.mean(), np.ones_like(positions)
