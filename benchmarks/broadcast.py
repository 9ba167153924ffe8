"""Eight mixed values between two gloo ranks: from one to the other, and summed over both."""

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import ddpsync
from benchmarks import workloads
from benchmarks.tools import duration, on_ranks, race, table

VALUES = [
    3,
    0.5,
    True,
    256,
    torch.ones(3),
    torch.ones(2, dtype=torch.long),
    torch.ones(4).half(),
    torch.tensor(1.0),
]


def one_call_each(collective):
    results = []
    for value in VALUES:
        tensor = value.clone() if torch.is_tensor(value) else torch.tensor(value)
        collective(tensor)
        results.append(tensor if torch.is_tensor(value) else tensor.item())
    return results


def measure(process):
    """The bare calls go to the group, as ddpsync's do. The `dist` functions add checks."""
    group, tensor = dist.group.WORLD, torch.ones(3)
    gathered, options = [torch.empty(3), torch.empty(3)], dist.BroadcastOptions()
    batch = workloads.batch("initial_training")
    broadcasts = {
        "`ddpsync.broadcast`": lambda: ddpsync.broadcast(VALUES),
        "one `dist.broadcast` each": lambda: one_call_each(lambda each: dist.broadcast(each, 0)),
        "`broadcast_object_list`": lambda: dist.broadcast_object_list(list(VALUES), 0),
        "`dist.broadcast` of one tensor": lambda: dist.broadcast(tensor, 0),
        "a bare broadcast of one tensor": lambda: group.broadcast([tensor], options).wait(),
        "`sync_and_trim` without `step`, 55 MB batch": lambda: ddpsync.sync_and_trim(batch),
    }
    sums = {
        "`ddpsync.all_reduce`": lambda: ddpsync.all_reduce(VALUES, "sum"),
        "one `dist.all_reduce` each": lambda: one_call_each(dist.all_reduce),
        "`all_gather_object`": lambda: dist.all_gather_object([None, None], VALUES),
        "`dist.all_gather` of one tensor": lambda: dist.all_gather(gathered, tensor),
        "a bare all-gather of one tensor": lambda: group.allgather([gathered], [tensor]).wait(),
    }
    # Many short rounds, so that the median leaves out those in which a rank lost its core.
    return [race(each, calls=10, rounds=201) for each in (broadcasts, sums)]


def beside_ours(times):
    ours = next(iter(times.values()))
    for name, seconds in times.items():
        yield {"call": name, "time": duration(seconds), "over ddpsync's": f"{seconds / ours:.2f}x"}


def own_work(ranks):
    """torch's fake backend sends nothing, and copies this rank's message into every rank's row."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    largest = torch.ones((16 << 20) // ranks // 4)
    times = race(
        {
            "8 mixed values": lambda: ddpsync.all_reduce(VALUES, "sum"),
            "floats up to the limit": lambda: ddpsync.all_reduce(largest, "sum"),
        }
    )
    dist.destroy_process_group()
    return {"ranks": ranks} | {name: duration(seconds) for name, seconds in times.items()}


def main():
    broadcasts, sums = on_ranks(2, measure)[1]
    table("Broadcast of 8 mixed values on 2 gloo ranks", beside_ours(broadcasts))
    table("Sum of 8 mixed values on 2 gloo ranks", beside_ours(sums))
    table("One rank's work in `all_reduce`, without the network", map(own_work, (8, 128, 1024)))
