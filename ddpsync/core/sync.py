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
from ddpsync.core.containers import is_tensordict
from ddpsync.core.distributions import Broadcast, Uniform
from ddpsync.core.launch import launched_world_size
from ddpsync.core.ranks import Group, Ranks, describe
from ddpsync.core.spec import COUNT, SKIP, Spec
from ddpsync.core.trimming import Batch, apply_properties, rebuild
from ddpsync.errors import DdpsyncError

_SAME_SPEC = "Build the same Spec, seed included, on every rank."
_SAME_BATCHES = f"Give all ranks' batches the same number of cycles, and {COUNT!r} to all or none."
_SAME_DRAWS = "Pass every rank the same step, and functions that depend on (rng, step) alone."
_NO_SPEC = "no spec"
_COUNT_IN_BATCH = Spec({COUNT: Broadcast()})
_worker_calls: collections.Counter[tuple[int, str]] = collections.Counter()

Values = dict[str, Any]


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

    If the batch already has a count, it is kept. With both a spec and a step, the drawn count
    replaces it.

    Args:
        batch: A tree of tensors. The drawn values are written into it if it is a mapping.
        spec: The properties to draw. Without it, `no_recycling_iters` is uniform over the cycles in
            the batch's last dimension.
        step: With it, every rank computes the same values. Without it, the source rank draws them
            and broadcasts. Inside a `Loader` it is the loader's step.
        training: If false, each property takes its `evaluate=` value and nothing is sent.
        device: Where to put the result.
        pack: Whether to return cycle-major copies instead of views. A worker or a `Loader` always
            does, since a view would carry every cycle to the main process.
        group: The ranks that agree. The default is all of them.
        src: The global rank whose values win. The default is the group's first.

    >>> batch = sync_and_trim({"aatype": torch.zeros(2, 256, 4)}, step=1)
    >>> batch["aatype"].shape[-1] == batch["no_recycling_iters"][0, 0] + 1
    tensor(True)
    """
    loader, in_worker = loading.current.get(), get_worker_info() is not None
    if in_worker and device is not None and torch.device(device).type != "cpu":
        raise DdpsyncError("a worker cannot move a batch to a GPU. Pass device= to ddpsync.Loader.")
    if loader:
        step, training = loader.step if step is None else step, training and loader.training

    if loader and loader.spec and spec in (None, loader.spec):
        if not loader.trims_now:
            return batch
        spec, values = loader.spec, loader.spec.draw(step or 0, training)
    elif not training:
        spec = _spec_for(batch, spec)
        values = own_values(batch, spec, 0, training)
    elif loader or in_worker:
        spec = _spec_for(batch, spec)
        values = _values_while_loading(batch, spec, step, group)
    elif step is not None and (known := _spec_without_broadcast(batch, spec, step, group)):
        spec, values = known, known.draw(step)
    else:
        batch, spec, values = take_from_source(batch, spec, step, Ranks.of(group), src)

    mode = _C.PACK if pack or loader or in_worker else _C.VIEW
    return apply_properties(
        batch, spec, values, None if device is None else as_device(device), mode
    )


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
    return _COUNT_IN_BATCH if COUNT in batch else _uniform_spec(_C.count_cycles(batch, SKIP))


def _keeps_count(batch: Any, spec: Spec, has_step: bool) -> bool:
    if spec.recycles in spec.broadcast_names:
        return True
    return bool(not has_step and spec.recycles and _holds(batch, spec.recycles))


def own_values(batch: Any, spec: Spec, step: int, training: bool, has_step: bool = True) -> Values:
    """The values as this rank finds them. Without a given step, the batch's count stays."""
    values = spec.draw(step, training)
    if spec.recycles and _keeps_count(batch, spec, has_step):
        values[spec.recycles] = spec.as_count(_count_in(batch, spec.recycles))
    return values


def _values_while_loading(batch: Any, spec: Spec, step: int | None, group: Group) -> Values:
    """Never communicates. A `DataLoader`'s workers take turns, so they can count its batches."""
    has_step = step is not None
    from_batch = spec.broadcast_names or (_keeps_count(batch, spec, has_step) and [spec.recycles])
    if from_batch and max(Ranks.of(group, needs_others=False).size, launched_world_size()) > 1:
        raise DdpsyncError(
            f"{from_batch[0]!r} is in the batch, so it has to come from the source rank, and "
            "collate_fn cannot communicate. Call sync_and_trim in the training step, pass spec= to "
            "ddpsync.Loader, or leave it out of the samples to have it drawn."
        )
    for name in spec.broadcast_names:
        _from_batch(batch, name)
    if step is None:
        worker = get_worker_info()
        if worker is None or isinstance(worker.dataset, IterableDataset):
            raise DdpsyncError(loading.NO_STEP_IN_STREAM)
        caller = (os.getpid(), spec.description)
        step = _worker_calls[caller] * worker.num_workers + worker.id
        _worker_calls[caller] += 1
    return own_values(batch, spec, step, True, has_step)


def _spec_without_broadcast(batch: Any, given: Spec | None, step: int, group: Group) -> Spec | None:
    """The spec, if every rank can draw all of it. The group compares each new spec once."""
    ranks = Ranks.of(group, needs_others=False)
    try:
        spec = _spec_for(batch, given)
    except DdpsyncError:
        # A rank with a bad batch first takes part in whatever the others are waiting in.
        if ranks.default_spec is _COUNT_IN_BATCH:
            return None
        if ranks.default_spec is None:
            ranks.exchange(lambda: _spec_for(batch, given))
        raise
    if spec.description not in ranks.checked_specs or not (given or ranks.default_spec):
        offers = ranks.exchange(lambda: (spec.description, spec.shown_draw(step)))
        specs, draws = zip(*offers, strict=True)
        ranks.require_equal("the specs", specs, _SAME_SPEC if given else _SAME_BATCHES)
        if not spec.broadcast_names:
            ranks.require_equal("the draws", draws, _SAME_DRAWS)
        ranks.checked_specs.add(spec.description)
    if given is None:
        ranks.default_spec = spec
    return None if spec.broadcast_names else spec


def take_from_source(
    batch: Batch, given: Spec | None, step: int | None, ranks: Ranks, src: int | None = None
) -> tuple[Batch, Spec, Values]:
    """One broadcast of the source's draws and of the `Broadcast()` values in its batch."""
    root, has_step = ranks.root(src), step is not None
    description = given.description if isinstance(given, Spec) else _NO_SPEC
    if step is None:
        step = ranks.calls[description] = ranks.calls.get(description, -1) + 1
    try:
        spec = _spec_for(batch, given)
        held = {name: _entry(batch, name) for name in spec.broadcast_names if name != spec.recycles}
        is_source = ranks.rank == root
        drawn = _pickled(own_values(batch, spec, step, True, has_step)) if is_source else None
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


def _pickled(values: Values) -> bytes:
    """Drawn values travel as one leaf, since only the source knows their shapes."""
    try:
        return pickle.dumps(values)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise DdpsyncError(f"the drawn values {values} cannot be pickled. Pass step=.") from error


def _holds(batch: Any, name: str) -> bool:
    return isinstance(batch, Mapping) and name in batch


def _from_batch(batch: Any, name: str) -> Any:
    if not _holds(batch, name):
        raise DdpsyncError(
            f"property {name!r} is Broadcast(), so the batch must be a mapping that holds it on "
            "every rank. Add it; any value of the right shape will do beyond the source."
        )
    return batch[name]


def _entry(batch: Any, name: str) -> Any:
    """A TensorDict's `get` leaves non-tensor data in the form in which it can be written back."""
    value = _from_batch(batch, name)
    return batch.get(name) if is_tensordict(batch) else value


def _count_in(batch: Any, name: str) -> Any:
    value = _from_batch(batch, name)
    if not isinstance(value, torch.Tensor | np.ndarray):
        return value
    if len(counts := set(value.flatten().tolist())) != 1:
        raise DdpsyncError(
            f"the count {name!r} holds {sorted(counts)[:8]}, but a batch has one count. Give all "
            "its samples the same, or leave it out to have it drawn."
        )
    return counts.pop()
