"""Eight mixed values to two gloo ranks."""

import torch
import torch.distributed as dist

import ddpsync
from benchmarks import workloads
from benchmarks.tools import duration, on_ranks, race, table


def measure(process):
    values = [
        3,
        0.5,
        True,
        256,
        torch.ones(3),
        torch.ones(2, dtype=torch.long),
        torch.ones(4).half(),
        torch.tensor(1.0),
    ]
    batch = workloads.batch("initial_training")

    def one_each():
        received = []
        for value in values:
            tensor = value.clone() if torch.is_tensor(value) else torch.tensor(value)
            dist.broadcast(tensor, 0)
            received.append(tensor if torch.is_tensor(value) else tensor.item())
        return received

    contenders = {
        "`ddpsync.broadcast`": lambda: ddpsync.broadcast(values),
        "one broadcast each": one_each,
        "`broadcast_object_list`": lambda: dist.broadcast_object_list(list(values), 0),
        "a bare broadcast of one tensor": lambda: dist.broadcast(values[4], 0),
        "`sync_and_trim` without `step`, 55 MB batch": lambda: ddpsync.sync_and_trim(batch),
    }
    return race(contenders, calls=200, rounds=21, wait=dist.barrier)


def main():
    times = on_ranks(2, measure)[1]
    ours = next(iter(times.values()))
    rows = (
        {"call": name, "time": duration(seconds), "over ddpsync's": f"{seconds / ours:.1f}x"}
        for name, seconds in times.items()
    )
    table("8 mixed values on 2 gloo ranks", rows)
