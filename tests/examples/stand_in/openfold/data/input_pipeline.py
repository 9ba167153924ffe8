import torch


def map_fn(fun, x):
    cycles = list(map(fun, x))
    return {name: torch.stack([cycle[name] for cycle in cycles], -1) for name in cycles[0]}
