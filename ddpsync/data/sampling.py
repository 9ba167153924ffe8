"""Runs the user's sampler, or the loader's own shuffle, and so gets an epoch's order."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from ddpsync.core.seeds import derive_seed
from ddpsync.data.batches import Array, Batches, read_indices
from ddpsync.data.cursor import Cursor, Origin
from ddpsync.data.epochs import receivers_among
from ddpsync.data.fingerprint import fingerprint
from ddpsync.data.own_states import is_stateful, load_sampler_states, states_of_samplers
from ddpsync.data.plan import Recipe
from ddpsync.data.position import OwnStates
from ddpsync.data.seeding import (
    TORCH,
    globals_restored,
    seed_globals,
    state_digests,
)
from ddpsync.errors import DdpsyncError

MOST_ITEMS = 2**28  # that a sampler may yield in an epoch
# A sampler counts as endless once it has yielded this much more than twice what was expected.
ENDLESS_BEYOND = 2**21


class Request(NamedTuple):
    """Which order is wanted. Items are indices, or the batches of a batch sampler."""

    epoch: int | None  # for `set_epoch`; None leaves the dataset and samplers in theirs
    seed: int
    variation: int  # the epoch, unless the seed is new for each pass
    limit: int | None = None  # the most items to take
    offset: int | None = None  # if given, `limit` items from there on, round and round

    @property
    def dataset_seed(self) -> int:
        return derive_seed(self.seed, "dataset", self.variation)


class Order(NamedTuple):
    items: Batches | Array | range
    recipe: Recipe | None = None
    generators: tuple[int, ...] = ()  # the global ones that it depends on, as places in a Triple
    states_before: OwnStates | None = None


class Sampling:
    """Owns the dataset and the samplers, as far as the main process deals with them."""

    def __init__(
        self,
        dataset: Any,
        shuffle: bool,
        sampler: Iterable[Any] | None,
        batch_sampler: Iterable[Iterable[Any]] | None,
        generator_seed: int,
        training: bool,
    ) -> None:
        self._training = training
        self.dataset, self.shuffle, self._generator_seed = dataset, shuffle, generator_seed
        self.is_stream = isinstance(dataset, IterableDataset)
        self.yields_batches = batch_sampler is not None
        self.sampler: Any = batch_sampler if self.yields_batches else sampler
        # The epoch that the dataset is in, and the seed under which workers are to follow it there.
        self.dataset_epoch: tuple[int, int] | None = None
        self.dataset_receivers = receivers_among([dataset], training)
        self._sampler_receivers = receivers_among(self.samplers(), training)
        self._kept: tuple[Request, Order] | None = None
        # The latest request, the samplers' states before it, and a fingerprint of those after it.
        self._latest: tuple[Request, OwnStates, int] | None = None
        self._cursor: Cursor | None = None
        self._restored_origin: Origin | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": None}

    def copy_for(self, dataset: Any) -> "Sampling":
        """A copy with samplers of its own, as far as they can be copied: they may have state."""
        sampler = self._copied_sampler()
        return self._with(dataset, self.sampler if sampler is None else sampler)

    def copy_for_guesses(self) -> "Sampling | None":
        """A copy whose epochs reach neither the dataset nor the user's samplers."""
        sampler = self._copied_sampler()
        if sampler is self.dataset or (sampler is None and self.sampler is not None):
            return None
        other = self._with(self.dataset, sampler)
        other.dataset_receivers = []
        other._restored_origin = self._cursor.origin if self._cursor else None
        return other

    def _copied_sampler(self) -> Any:
        try:
            return copy.deepcopy(self.sampler, {id(self.dataset): self.dataset})
        except Exception:
            return None

    def _with(self, dataset: Any, sampler: Any) -> "Sampling":
        of_samples, of_batches = (None, sampler) if self.yields_batches else (sampler, None)
        other = Sampling(
            dataset, self.shuffle, of_samples, of_batches, self._generator_seed, self._training
        )
        other.accept_changes()
        return other

    def samplers(self) -> list[Any]:
        return [each for each in nested_samplers(self.sampler) if each is not self.dataset]

    def sharded_sampler(self) -> tuple[Any, int] | None:
        """A sampler that takes one rank's share, and its number of ranks."""
        for sampler in self.samplers():
            ranks = getattr(sampler, "num_replicas", None) or getattr(sampler, "world_size", None)
            if isinstance(ranks, int) and ranks > 1 and hasattr(sampler, "rank"):
                return sampler, ranks
        return None

    def dataset_length(self) -> int | None:
        return known_length(self.dataset)

    def shared_length(self, shard: bool) -> int | None:
        """The dataset's length, if it has to be the same on all ranks."""
        return self.dataset_length() if shard and not self.is_stream else None

    def declared_items(self) -> int | None:
        return known_length(self.dataset if self.sampler is None else self.sampler)

    # Epochs

    @property
    def changes_by_epoch(self) -> bool:
        return bool(self.dataset_receivers or self._sampler_receivers)

    def chosen_epoch(self) -> int | None:
        """The epoch that the user has given to a sampler or the dataset directly."""
        epochs = (each.chosen_epoch() for each in self._sampler_receivers + self.dataset_receivers)
        return next((epoch for epoch in epochs if epoch is not None), None)

    def accept_changes(self) -> None:
        """Forgets that the user has chosen an epoch."""
        for receiver in self._sampler_receivers + self.dataset_receivers:
            receiver.accept_changes()

    def hand_over_samplers(self) -> None:
        for receiver in self._sampler_receivers:
            receiver.hand_over()

    def start_epoch(self, request: Request) -> None:
        with globals_restored():
            self._send_epoch(request)
        self.accept_changes()

    def _send_epoch(self, request: Request) -> None:
        """It leaves the global generators as the sampler is to find them."""
        for receiver in self.dataset_receivers if request.epoch is not None else ():
            seed_globals(request.dataset_seed)
            epoch = receiver.offer(request.epoch or 0)
            self.dataset_epoch = None if epoch is None else (epoch, request.dataset_seed)
        seed_globals(derive_seed(request.seed, "sampler", request.variation))
        for receiver in self._sampler_receivers if request.epoch is not None else ():
            receiver.offer(request.epoch or 0)

    # Their own states

    def own_states(self) -> OwnStates:
        """Those of the samplers are from before an order that has not been used yet."""
        kept = self._kept and self._kept[1].states_before
        states = dict(kept or self.sampler_states())
        if not self.is_stream and is_stateful(self.dataset):
            states["dataset"] = copy.deepcopy(self.dataset.state_dict())
        return states

    def load_own_states(self, states: OwnStates) -> None:
        if "dataset" in states and is_stateful(self.dataset):
            self.dataset.load_state_dict(copy.deepcopy(states["dataset"]))
        load_sampler_states(self.samplers(), states)
        self._kept = self._latest = self._cursor = None
        self._restored_origin = Origin(*states["origin"]) if "origin" in states else None
        self.accept_changes()

    def sampler_states(self) -> OwnStates:
        origin = self._cursor.origin if self._cursor else self._restored_origin
        return states_of_samplers(self.samplers()) | ({"origin": tuple(origin)} if origin else {})

    # Orders

    def kept_seed(self, epoch: int) -> int | None:
        """The seed of the order that `len` has made for this epoch, if it has."""
        return self._kept[0].seed if self._kept and self._kept[0].epoch == epoch else None

    def order(self, request: Request, keep: bool = False) -> Order:
        """Sends `set_epoch` and runs the sampler. With `keep`, the next such request is free."""
        if self._kept and self._kept[0] == request:
            order = self._kept[1]
        else:
            self._undo_earlier_run(request)
            before = self.sampler_states()
            with globals_restored():
                order = self._make_order(request)._replace(states_before=before)
            self.accept_changes()
            if before and request.offset is None:
                self._latest = request, before, fingerprint(self.sampler_states())
        runs_once = isinstance(self.sampler, Iterator) and not is_stateful(self.sampler)
        self._kept = (request, order) if keep or (runs_once and request.offset is None) else None
        return order

    def _undo_earlier_run(self, request: Request) -> None:
        """A peek must not move the samplers on. What the user did to them since stands."""
        if self._latest and self._latest[0] == request:
            _, before, after = self._latest
            if fingerprint(self.sampler_states()) == after:
                load_sampler_states(self.samplers(), before)

    def replay(self, request: Request, states_before: OwnStates | None) -> None:
        """Brings about what starting an epoch did to the dataset and samplers, for a resume."""
        now = self.own_states()
        if self.sampler is None or request.offset is not None or states_before is None:
            self.start_epoch(request)
        else:
            self.load_own_states(states_before)
            self.order(request)
        self.load_own_states(now)

    def _make_order(self, request: Request) -> Order:
        if self.sampler is not None and request.limit and request.offset is not None:
            return Order(self._carry_on(request, request.offset, request.limit))
        self._send_epoch(request)
        if self.sampler is None:
            return self._own_order(request)
        digests = state_digests()
        # A sampler that was restored at its end first reports that, and then starts afresh.
        items = self._read_epoch(request.limit)
        items = items if len(items) else self._read_epoch(request.limit)
        used = (at for at, digest in enumerate(state_digests()) if digest != digests[at])
        return Order(items, generators=tuple(used))

    def _own_order(self, request: Request) -> Order:
        samples = self.dataset_length()
        if samples is None:
            raise DdpsyncError("the dataset has no __len__. Add one, or pass a sampler.")

        generators = (TORCH,) if self.shuffle else ()

        def recipe(number: int) -> Recipe:
            seed = derive_seed(request.seed, "order", number, self._generator_seed)
            return Recipe(samples, seed if self.shuffle else None)

        if request.limit is None or samples == 0:
            whole = recipe(request.variation)
            return Order(whole.order(), whole, generators)
        if request.offset is None:
            return Order(np.array(recipe(request.variation).order()[: request.limit]))
        # A stretch of one round after another, so that short epochs leave no sample out.
        begin, end = request.offset, request.offset + request.limit
        parts = [
            np.array(
                recipe(number).order()[max(begin - number * samples, 0) : end - number * samples]
            )
            for number in range(begin // samples, (end - 1) // samples + 1)
        ]
        return Order(np.concatenate(parts), generators=generators)

    def _read(self, items: Iterable[Any], most_indices: int | None = None) -> Batches | Array:
        return Batches.read(items, most_indices) if self.yields_batches else read_indices(items)

    def _read_epoch(self, count: int | None) -> Batches | Array:
        if count is not None:
            return self._read(itertools.islice(self.sampler, count))
        declared = known_length(self.sampler)
        most = min(2 * max(declared or 0, self.dataset_length() or 0) + ENDLESS_BEYOND, MOST_ITEMS)
        if (declared or 0) <= MOST_ITEMS:
            most_indices = most if declared is None else MOST_ITEMS
            items = self._read(itertools.islice(self.sampler, most + 1), most_indices + 1)
            indices = items.indices if isinstance(items, Batches) else ()
            if len(items) <= most and len(indices) <= most_indices:
                return items
        raise DdpsyncError(
            f"the sampler yields more than {most:,} items, and Loader reads a whole epoch of it at "
            f"once. Pass steps_per_epoch=. If it ends within {MOST_ITEMS:,}, give it a __len__."
        )

    def _carry_on(self, request: Request, offset: int, count: int) -> Batches | Array:
        cursor = self._cursor
        if cursor and cursor.latest and cursor.latest[:2] == (offset, count):
            self._send_epoch(request)
            return cursor.latest[2]
        if cursor is None or cursor.offset > offset:
            origin, self._restored_origin = self._restored_origin, None
            cursor = self._cursor = Cursor(
                self.sampler, self.samplers(), request.seed, offset, origin
            )
        if cursor.offset < offset:
            cursor.catch_up(offset, request.epoch or 0, self._sampler_receivers)
        self._send_epoch(request)
        with cursor.reading(count) as upcoming:
            items = self._read(upcoming)
        cursor.latest = offset, count, items
        return items


def nested_samplers(*outer: Any) -> Iterator[Any]:
    """The given samplers and those that they wrap, each once."""
    seen = {id(None)}
    waiting = list(outer)
    while waiting:
        sampler = waiting.pop(0)
        if id(sampler) not in seen:
            seen.add(id(sampler))
            yield sampler
            waiting += [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]


def known_length(source: Any) -> int | None:
    """A wrapper may have a `__len__` that fails with the inner one's."""
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None
    except OverflowError:  # endless samplers like to claim a huge length
        return 2**63
