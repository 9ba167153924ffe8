"""`sync_and_trim`: the ranks agree on a step's properties, then each trims its batch to them."""

import collections
import functools
import os
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ddpsync import _C
from ddpsync.core import loading
from ddpsync.core.arguments import Device, as_device
from ddpsync.core.distributions import Broadcast, Uniform
from ddpsync.core.ranks import Group, Ranks, describe
from ddpsync.core.spec import COUNT, SKIP, Spec, comparable
from ddpsync.core.trimming import Batch, apply_properties, rebuild
from ddpsync.errors import DdpsyncError

_SAME_SPEC = "Build the same Spec, seed included, on every rank."
_SAME_BATCHES = f"Give all ranks' batches the same number of cycles, and {COUNT!r} to all or none."
_SAME_DRAWS = "Pass every rank the same step, and functions that depend on (rng, step) alone."
_NO_SPEC = "no spec"
_COUNT_IN_BATCH = Spec({COUNT: Broadcast()})
_worker_calls: collections.Counter[tuple[int, str]] = collections.Counter()


def sync_and_trim(
    batch: Batch,
    spec: Spec | None = None,
    *,
    step: int | None = None,
    training: bool = True,
    device: Device | None = None,
    pack: bool = False,
    group: Group = None,
    src: int | None = None,
) -> Batch:
    """Returns `batch` with this step's shared properties in it, trimmed to their count.

    Without `step`, the source rank draws and broadcasts. With it, every rank computes the same
    values. With no `spec`, `no_recycling_iters` is uniform over the cycles that the batch holds.

    >>> batch = sync_and_trim({"aatype": torch.zeros(2, 256, 4)}, step=1)
    >>> batch["aatype"].shape[-1] == batch["no_recycling_iters"][0, 0] + 1
    tensor(True)
    """
    if loading.current.get() is not None or get_worker_info() is not None:
        return _sync_while_loading(batch, spec, step, training, device)

    if not training:
        spec = _spec_for(batch, spec)
        values = _local_values(batch, spec, 0, training)
    elif step is None:
        batch, spec, values = _take_from_source(batch, spec, None, Ranks.of(group), src)
    else:
        checked = _checked_spec(batch, spec, step, Ranks.of(group, needs_others=False))
        if checked is None or checked.broadcast_names:
            batch, spec, values = _take_from_source(batch, spec, step, Ranks.of(group), src)
        else:
            spec, values = checked, checked.draw(step)
    target = None if device is None else as_device(device)
    return apply_properties(batch, spec, values, target, _C.PACK if pack else _C.VIEW)


@functools.cache
def _uniform_spec(cycles: int) -> Spec:
    return Spec({COUNT: Uniform(0, cycles - 1)})


def _spec_for(batch: Any, given: Spec | None) -> Spec:
    if isinstance(given, Spec):
        return given
    if given is not None:
        raise DdpsyncError(f"spec must be a ddpsync.Spec, not {given!r}. Wrap it in Spec(...).")
    if not isinstance(batch, dict | Mapping):
        raise DdpsyncError(
            f"without a spec the batch must be a mapping, to hold {COUNT!r}, but it is a "
            f"{type(batch).__name__}. Pass a Spec, or put the batch in a dict."
        )
    if COUNT in batch:
        return _COUNT_IN_BATCH
    return _uniform_spec(_C.count_cycles(batch, SKIP))


def _checked_spec(batch: Any, given: Spec | None, step: int, ranks: Ranks) -> Spec | None:
    """Compares a spec with the other ranks' the first time that the group sees it.

    None stands for a bad batch that has yet to take part in a broadcast.
    """
    try:
        spec = _spec_for(batch, given)
    except DdpsyncError:
        if ranks.default_spec is _COUNT_IN_BATCH:
            return None
        if ranks.default_spec is None:  # the others are waiting for this rank's spec
            ranks.exchange(lambda: _spec_for(batch, given))
        raise
    if spec.description not in ranks.checked_specs or not (given or ranks.default_spec):
        fix = _SAME_SPEC if given else _SAME_BATCHES
        # Functions cannot be compared, but what they give can.
        offers = ranks.exchange(lambda: (spec.description, _shown_draw(spec, step)))
        ranks.require_equal("the specs", [offer[0] for offer in offers], fix)
        ranks.require_equal("the draws", [offer[1] for offer in offers], _SAME_DRAWS)
        ranks.checked_specs.add(spec.description)
    if given is None:
        ranks.default_spec = spec
    return spec


def _shown_draw(spec: Spec, step: int) -> str:
    return "" if spec.broadcast_names else comparable(repr(sorted(spec.draw(step).items())))


def _take_from_source(
    batch: Batch, given: Spec | None, step: int | None, ranks: Ranks, src: int | None
) -> tuple[Batch, Spec, dict[str, Any]]:
    root = ranks.root(src)
    description = given.description if isinstance(given, Spec) else _NO_SPEC
    is_counted = step is None
    if step is None:
        step = ranks.calls[description] = ranks.calls.get(description, -1) + 1
    try:
        spec = _spec_for(batch, given)
        held = {
            name: _from_batch(batch, name) for name in spec.broadcast_names if name != spec.recycles
        }
        drawn = None
        if ranks.rank == root:
            values = _local_values(batch, spec, step, training=True)
            if (
                is_counted
                and spec.recycles
                and isinstance(batch, Mapping)
                and spec.recycles in batch
            ):
                values[spec.recycles] = _count_in(batch, spec)
            drawn = _pickled(values)
    except Exception as error:
        try:
            ranks.broadcast(None, root, problem=describe(error))
        except DdpsyncError:
            raise error from error.__cause__
        raise
    message: dict[str, Any] = {"spec": description, "drawn": drawn, "batch": held}
    message = ranks.broadcast(message, root)
    if message["spec"] != description:
        raise DdpsyncError(
            f"the specs differ between ranks: rank {ranks.members[root]} has {message['spec']} "
            f"and rank {ranks.global_rank} has {description}. {_SAME_SPEC}"
        )
    if held:
        batch = rebuild(batch, items=message["batch"])
    return batch, spec, pickle.loads(message["drawn"])


def _pickled(values: dict[str, Any]) -> bytes:
    """Drawn values travel as one leaf, since only the source knows their shapes."""
    try:
        return pickle.dumps(values)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise DdpsyncError(f"the drawn values {values} cannot be pickled. Pass step=.") from error


def _local_values(batch: Any, spec: Spec, step: int, training: bool) -> dict[str, Any]:
    values = spec.draw(step, training)
    if spec.recycles and spec.recycles in spec.broadcast_names:
        values[spec.recycles] = _count_in(batch, spec)
    return values


def _from_batch(batch: Any, name: str) -> Any:
    if not isinstance(batch, Mapping) or name not in batch:
        raise DdpsyncError(
            f"property {name!r} is Broadcast(), so the batch must be a mapping that holds it on "
            "every rank. Add it; any value of the right shape will do beyond the source."
        )
    return batch[name]


def _count_in(batch: Any, spec: Spec) -> int:
    value = _from_batch(batch, spec.recycles or "")
    if isinstance(value, torch.Tensor | np.ndarray):
        counts = set(value.flatten().tolist())
        if len(counts) != 1:
            raise DdpsyncError(
                f"the count {spec.recycles!r} holds {sorted(counts)[:8]}, but a batch has one "
                "count. Give all its samples the same, or leave it out to have it drawn."
            )
        value = counts.pop()
    return spec.as_count(value)


def _sync_while_loading(
    batch: Batch, spec: Spec | None, step: int | None, training: bool, device: Device | None
) -> Batch:
    """Never communicates, and always packs: a view would ship every cycle to the main process."""
    worker = get_worker_info()
    if worker is not None and device is not None and torch.device(device).type != "cpu":
        raise DdpsyncError("a worker cannot move a batch to a GPU. Pass device= to ddpsync.Loader.")
    if loader := loading.current.get():
        step = loader.step if step is None else step
        training = training and loader.training
        if loader.spec and spec in (None, loader.spec):
            spec = loader.spec
            if step is None or spec.recycles in spec.broadcast_names:
                return batch  # the loader does it all, in the main process
    spec = _spec_for(batch, spec)
    if training and spec.broadcast_names and not (loader and spec is loader.spec):
        raise DdpsyncError(
            f"{spec.broadcast_names[0]!r} has to come from the source rank, and collate_fn cannot "
            "communicate. Call sync_and_trim in the training step, or pass spec= to ddpsync.Loader."
        )
    if training and step is None:
        if worker is None or isinstance(worker.dataset, IterableDataset):
            raise DdpsyncError(loading.NO_STEP_IN_STREAM)
        caller = (os.getpid(), spec.description)
        step = _worker_calls[caller] * worker.num_workers + worker.id
        _worker_calls[caller] += 1
    target = None if device is None else as_device(device)
    return apply_properties(
        batch, spec, _local_values(batch, spec, step or 0, training), target, _C.PACK
    )
