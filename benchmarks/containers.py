"""TensorDicts and graph batches from workers, collated as their libraries do it."""

import itertools

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data

import ddpsync
from benchmarks.tools import compared, table
from benchmarks.transport import WORKERS, Repeating, in_turns

SAMPLES = 16  # a batch
SIZES = {"1 MB": (10**6, 100), "100 MB": (10**8, 8)}  # a batch's bytes, and how many to time
SPEC = ddpsync.Spec({"no_recycling_iters": ddpsync.Uniform(0, 3)})


def tensordict(sample_bytes):
    """Eight tensors of four cycles, half of them nested."""

    def leaves():
        return {name: torch.ones(sample_bytes // 8 // 16, 4) for name in "abcd"}

    return TensorDict(leaves() | {"nested": leaves()})


def graph(sample_bytes):
    """Each node has 32 features, a position and 8 edges with 4 features."""
    nodes = sample_bytes // 404
    return Data(
        x=torch.ones(nodes, 32),
        pos=torch.ones(nodes, 3),
        edge_index=torch.randint(nodes, (2, 8 * nodes)),
        edge_attr=torch.ones(8 * nodes, 4),
        y=torch.ones(1),
    )


def sliced(batches):
    for step, batch in enumerate(batches):
        keep = SPEC.draw(step)["no_recycling_iters"] + 1
        yield batch.apply(lambda leaf, keep=keep: leaf[..., :keep])


def rows(size, batch_bytes, count):
    def row(name, dataset, spec=None, **options):
        options |= {"batch_size": SAMPLES, "num_workers": WORKERS}
        contenders = {
            "ddpsync": lambda: ddpsync.Loader(dataset, spec=spec, **options),
            "`DataLoader`": lambda: (sliced if spec else iter)(DataLoader(dataset, **options)),
        }
        return compared({"batch": name, "size": size}, in_turns(contenders, count))

    samples = [tensordict(batch_bytes // SAMPLES) for _ in range(SAMPLES)]
    yield row("`TensorDict` samples", Repeating(samples))
    yield row("the same, trimmed", Repeating(samples), SPEC)
    indices = list(range(SAMPLES)) * 2 * count
    yield row("one `TensorDict` as the dataset", torch.stack(samples), sampler=indices)
    graphs = [graph(batch_bytes // SAMPLES) for _ in range(SAMPLES)]
    yield row("graphs", Repeating(graphs), collate_fn=Batch.from_data_list)


def main():
    table(
        f"A batch of {SAMPLES} samples from {WORKERS} workers to the loop",
        itertools.chain.from_iterable(rows(size, *rest) for size, rest in SIZES.items()),
    )
