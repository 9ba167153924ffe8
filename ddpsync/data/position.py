"""Where a loader stands. `Position` owns that, and everything else only reports to it."""

import weakref
from typing import Any, NamedTuple, Protocol

from ddpsync.data.plan import Plan
from ddpsync.data.seeding import Triple

# The `state_dict` of a dataset and of its samplers, by role.
OwnStates = dict[str, Any]


class Seeds(NamedTuple):
    shared: int
    # What each rank's own generators held, for streams and shard=False.
    by_rank: tuple[Triple, ...] = ()


class Round(NamedTuple):
    """One reading of a rank's stream from its beginning."""

    number: int
    start: int  # the number of its first batch
    # Digests of the leaves of its first `samples`, by which a resume knows them again.
    samples: int = 0
    digests: dict[str, int] | None = None


class Progress(NamedTuple):
    """How far an epoch has got. It is the same on every rank."""

    epoch: int
    first_step: int | None = None  # the step of the epoch's first draw, once it is known
    # With steps_per_epoch: how many items came before this epoch, and end with it.
    offset: int | None = None
    end_offset: int | None = None
    done: int = 0  # batches that each rank has received
    total: int | None = None  # batches that each rank will have received, if that is known
    world_size: int = 1
    batch_size: int | None = None
    stream_workers: int | None = None  # the workers of an IterableDataset, which decide its order
    dataset_length: int | None = None
    order_seed: int = 0
    noise_seed: int | None = None
    plans: tuple[Plan, ...] = ()  # one for all ranks, or with shard=False one for each
    planned_at: int = 0  # what `done` was when the plans were at their `start`
    # Own states before the sampler ran, and with shard=False after it, one for each plan.
    states_before: tuple[OwnStates, ...] = ()
    states_after: tuple[OwnStates, ...] = ()
    rounds: tuple[Round, ...] = ()  # of a stream, one for each rank
    is_format_1: bool = False  # such an epoch ends by the rules that it began with

    @property
    def is_finished(self) -> bool:
        return self.done == self.total

    def with_first_step(self, usual_draws: int) -> "Progress":
        """Epochs that this loader has not seen count as `usual_draws` long."""
        is_known = self.first_step is not None
        return self if is_known else self._replace(first_step=self.epoch * usual_draws)

    def plans_left(self) -> tuple[Plan, ...]:
        return tuple(plan.after(self.done - self.planned_at) for plan in self.plans)


class Reader(Protocol):
    """An iterator over the loader."""

    is_exhausted: bool
    admitted_at: int


class _Mark(NamedTuple):
    progress: Progress | None = None
    reader: "weakref.ref[Reader] | None" = None  # that got there; None after a restore
    requested: int | None = None  # the epoch that was asked for since

    def live_reader(self) -> Reader | None:
        reader = self.reader() if self.reader else None
        return None if reader is None or reader.is_exhausted else reader


class Position:
    """The position is that of the iterator that yielded last.

    Note [Peeks]
    People look at one batch with `next(iter(loader))`, which must not cost an epoch or a restored
    position. So an iterator's first batch is recorded with the mark from before it, and another
    iterator starts from that mark. People also draw one random batch after another in this way,
    so a second peek in a row is kept.
    """

    def __init__(self, accumulate: int) -> None:
        self.seeds: Seeds | None = None
        self.nested_passes = 0  # that have begun inside the pass under way
        self._accumulate = accumulate
        self._restores = 0
        self._mark = _Mark()
        self._before_peek: _Mark | None = None
        self._follows_peek = self._peek_is_nested = False
        self._is_driven = False
        self._confirmed: Progress | None = None

    # Asking

    @property
    def progress(self) -> Progress | None:
        return self._mark.progress

    @property
    def requested(self) -> int | None:
        return self._settled().requested

    @property
    def is_nested(self) -> bool:
        """Whether a pass that began now would run inside another."""
        mark = self._settled()
        is_open = mark.live_reader() is not None and mark.progress and not mark.progress.is_finished
        return bool(is_open and mark.requested is None)

    def running(self) -> Any:
        """The iterator of the pass under way, unless another epoch has been asked for."""
        for mark in filter(None, (self._mark, self._before_peek)):
            if (reader := mark.live_reader()) is not None and mark.progress:
                return reader if mark.requested in (None, mark.progress.epoch) else None
        return None

    def is_held_by(self, reader: Reader) -> bool:
        return self._mark.live_reader() is reader

    def upcoming(self) -> Progress:
        """Where the next pass would start."""
        return self._after(self._settled())

    def following(self, progress: Progress) -> Progress:
        """Where the epoch after that of `progress` would start."""
        return self._after(_Mark(progress, requested=progress.epoch + 1))

    def current(self) -> Progress:
        """The progress so far. A peek inside a pass does not count."""
        pass_goes_on = self._settled().live_reader() is not None
        peek_is_over = self._peek_is_nested and self._mark.live_reader() is None
        mark = self._settled() if pass_goes_on or peek_is_over else self._mark
        if mark.progress is None or mark.requested not in (None, mark.progress.epoch):
            return self._after(mark)
        return mark.progress

    def to_save(self) -> Progress:
        return (self._confirmed or Progress(0)) if self._is_driven else self.current()

    # Changing

    def request(self, epoch: int | None) -> None:
        self._mark = self._mark._replace(requested=epoch)
        if before := self._before_peek:
            # Whoever asks for the epoch after a one-batch pass has meant that pass.
            was_meant = self.progress and (epoch, 1) == (
                self.progress.epoch + 1,
                self.progress.done,
            )
            self._before_peek = None if was_meant else before._replace(requested=epoch)

    def suggest(self, epoch: int | None) -> None:
        """The user has set this epoch on a sampler or dataset. A later one is a warm start."""
        if epoch is not None and self.requested is None and epoch > self.upcoming().epoch:
            self.request(epoch)

    def admit(self, seeds: Seeds) -> int:
        """A pass begins. What it records counts until the position is restored."""
        self.seeds = seeds
        return self._restores

    def restore(self, progress: Progress | None, seeds: Seeds | None = None) -> None:
        self._mark, self._before_peek, self._follows_peek = _Mark(progress), None, False
        self._confirmed, self.seeds = progress, seeds or self.seeds
        self._restores += 1

    def record(self, reader: Reader, progress: Progress, is_first: bool) -> None:
        """`reader` has got to `progress`. See Note [Peeks]."""
        if reader.admitted_at != self._restores:
            return
        mark = self._mark
        if not is_first and mark.reader and mark.reader() is reader:
            self._mark = _Mark(progress, mark.reader, mark.requested)
            self._before_peek, self._follows_peek = None, False
            return
        before, is_nested = self._settled(), self.is_nested
        # A framework reads on to the end of an epoch, or else asks for the next.
        leaves_more = not (reader.is_exhausted if self._is_driven else progress.is_finished)
        is_peek = is_first and leaves_more
        if is_first:
            self.nested_passes = self.nested_passes + 1 if is_nested else 0
        self._mark = _Mark(progress, weakref.ref(reader), None if is_first else before.requested)
        self._before_peek = before if is_peek and (is_nested or not self._follows_peek) else None
        self._follows_peek, self._peek_is_nested = is_peek, is_nested

    # For a framework, which reads ahead of its step and chooses the epochs

    def drive(self, is_driven: bool) -> None:
        """While it is driven, states hold the progress that was last confirmed or restored."""
        if is_driven and not self._is_driven:
            self._confirmed = self._settled().progress
        elif self._is_driven and not is_driven:
            self._take_back_reading_ahead()
        self._is_driven = is_driven

    @property
    def confirmed(self) -> Progress | None:
        return self._confirmed

    def confirm(self, progress: Progress | None) -> None:
        """The batches up to `progress` have reached the step."""
        self._confirmed = progress

    def _take_back_reading_ahead(self) -> None:
        mark, confirmed = self._mark, self._confirmed
        if mark.progress is not confirmed:
            self._mark = _Mark(confirmed, mark.reader)

    def __getstate__(self) -> dict[str, Any]:
        mark = self._settled()
        if mark.reader:  # a copy starts the next epoch, as this loader would
            mark = _Mark(self._after(mark))
        return vars(self) | {"_mark": mark, "_before_peek": None}

    def _settled(self) -> _Mark:
        return self._before_peek or self._mark

    def _after(self, mark: _Mark) -> Progress:
        last, epoch = mark.progress, mark.requested
        if last is None:
            return Progress(epoch or 0)
        is_restored = mark.reader is None
        if epoch is None:
            epoch = last.epoch + (not is_restored or last.is_finished)
        if epoch == last.epoch:
            return last if is_restored else Progress(epoch, last.first_step, last.offset)
        if epoch != last.epoch + 1 or last.first_step is None or not (last.total or last.done):
            return Progress(epoch)
        first_step = last.first_step - (-(last.total or last.done) // self._accumulate)
        if last.stream_workers is None or last.offset is None:
            return Progress(epoch, first_step, last.end_offset)
        # A stream cannot skip cheaply, so it goes on where it was left.
        return last._replace(
            epoch=epoch, first_step=first_step, offset=last.offset + last.done, done=0, total=None
        )
