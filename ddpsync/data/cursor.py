"""A sampler's iterator that lasts from one epoch to the next, for `steps_per_epoch=`."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ddpsync.core.seeds import derive_seed
from ddpsync.data.batches import Array, Batches
from ddpsync.data.epochs import EpochReceiver
from ddpsync.data.fingerprint import fingerprint
from ddpsync.data.own_states import is_stateful, load_sampler_states, states_of_samplers
from ddpsync.data.position import OwnStates
from ddpsync.data.seeding import PrivateGlobals, globals_restored, seed_globals


class Origin(NamedTuple):
    """The start of a round, from which a resume runs the sampler again."""

    round: int
    offset: int
    states: OwnStates


class Cursor:
    """It starts the sampler again whenever that ends, which makes a round.

    A sampler whose `state_dict` changes from item to item knows its place, and needs no origin.
    Any other that has a state is run again from the start of its round. One that has none may
    hide a generator, so it is run again from its first round.
    """

    def __init__(
        self, sampler: Any, samplers: list[Any], seed: int, offset: int, origin: Origin | None
    ) -> None:
        """`samplers` includes those that `sampler` wraps. It may start before `offset`."""
        self._sampler, self._samplers, self._seed = sampler, samplers, seed
        self._stateful = list(filter(is_stateful, samplers))
        self._goes_back = origin is not None and origin.offset < offset
        if origin is None or not self._goes_back:
            first = offset if self._stateful else 0
            origin = Origin(first, first, states_of_samplers(samplers))
        self.origin: Origin | None = origin
        self.offset = origin.offset
        self.latest: tuple[int, int, Batches | Array] | None = None  # an offset, a count, the items
        self._items = self._rounds(origin.round)
        self._generators = PrivateGlobals()
        self._earlier_fingerprint: list[int] = []

    @contextlib.contextmanager
    def reading(self, count: int) -> Iterator[Iterator[Any]]:
        self._earlier_fingerprint = self._fingerprint()
        with self._generators.in_place():
            yield itertools.islice(self._items, count)
        if self._fingerprint() != self._earlier_fingerprint:
            self.origin = None

    def catch_up(self, offset: int, epoch: int, receivers: list[EpochReceiver]) -> None:
        """Passes over the items of earlier epochs, each under its own `set_epoch`."""
        each = max(offset // max(epoch, 1), 1)
        chosen = {receiver: receiver.chosen_epoch() for receiver in receivers}
        restored = None
        if self._goes_back and self.origin:
            restored, self._goes_back = states_of_samplers(self._samplers), False
            load_sampler_states(self._samplers, self.origin.states)
        while self.offset < offset:
            earlier = self.offset // each
            with globals_restored():
                seed_globals(derive_seed(self._seed, "sampler", earlier))
                for receiver, at in chosen.items():
                    receiver.send(earlier if at is None else max(at - epoch + earlier, 0))
            with self.reading(min((earlier + 1) * each, offset) - self.offset) as items:
                if not collections.deque(items, maxlen=1):
                    break
        if restored and self._stateful:  # training may have changed them since the round began
            load_sampler_states(self._samplers, restored)
        for receiver, at in chosen.items():
            receiver.accept_changes()
            if at is not None:
                receiver.choose(at)

    def _fingerprint(self) -> list[int]:
        sources = self._stateful if self.origin else []
        return [fingerprint(sampler.state_dict()) for sampler in sources]

    def _rounds(self, first: int) -> Iterator[Any]:
        empty_rounds = 0
        for number in itertools.count(first):
            if self._stateful and self.origin:
                self.origin = Origin(number, self.offset, states_of_samplers(self._samplers))
            seed_globals(derive_seed(self._seed, "sampler", number))
            empty_rounds += 1
            for item in self._sampler:
                if empty_rounds:
                    empty_rounds, self._earlier_fingerprint = 0, self._fingerprint()
                self.offset += 1
                yield item
            if empty_rounds == 2:
                return
