import json

import numpy as np

from openfold import parses


def from_pdb_string(pdb_str, chain_id=None):
    parses["pdb"] += 1
    return np.array(json.loads(pdb_str)[chain_id], np.float32)
