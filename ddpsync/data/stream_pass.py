"""A pass over an IterableDataset, which shards itself and whose end shows only when it comes."""

import itertools
import logging
from collections.abc import Iterable
from typing import Any

import torch

from ddpsync.core.seeds import derive_seed
from ddpsync.core.trimming import rebuild
from ddpsync.data.agreement import variation_of
from ddpsync.data.base_pass import Pass, Received
from ddpsync.data.context import Context
from ddpsync.data.data_check import FIRST_SAMPLES, require_distinct_streams
from ddpsync.data.plan import Tail
from ddpsync.data.position import Progress, Round, Seeds
from ddpsync.data.sampling import Request
from ddpsync.data.stream_reader import StreamReader, StreamTasks
from ddpsync.data.tasks import Header, StreamStart
from ddpsync.errors import DdpsyncError

# A fresh loader cannot know how long a stream's earlier epochs were, so it starts far beyond them.
_UNKNOWN_EPOCH_BATCHES = 2**32

Loaded = tuple[Header, Any]


def declared_batches(context: Context) -> int | None:
    items, size = context.sampling.declared_items(), context.fetcher.batch_size or 1
    if context.settings.steps_per_epoch or items is None:
        return context.settings.steps_per_epoch
    return items // size if context.fetcher.drop_last else -(-items // size)


def stream_length(context: Context, world_size: int) -> int:
    settings = context.settings
    # Training goes on until the longest shard ends, which this rank cannot know.
    is_known = settings.steps_per_epoch or settings.tail is Tail.LEAVE or world_size == 1
    if not is_known or (length := declared_batches(context)) is None:
        raise TypeError(
            "this IterableDataset's epoch has no known length; steps_per_epoch= gives it one"
        )
    return length


class StreamPass(Pass):
    _reader: StreamReader | None = None
    _filler: Loaded = (Header(), None)
    _carries_on = False

    def __len__(self) -> int:
        return stream_length(self._context, self._context.ranks(needs_others=False).size)

    def _begin(self, progress: Progress, seeds: Seeds, is_nested: bool) -> Progress:
        if progress.is_finished:
            return progress
        context, settings, ranks = self._context, self._settings, self._ranks
        self._seeds, self._is_nested = seeds, is_nested
        self._trains = not settings.tail.evaluates
        self._carries_on = bool(
            settings.carries_on and self._trains and not (is_nested or progress.is_format_1)
        )
        self._checks = settings.check_data and self._trains and not progress.is_format_1
        self._repeats, self.length = 0, settings.steps_per_epoch
        layout = (ranks.size, context.worker_count, context.fetcher.batch_size)
        is_same = layout == (progress.world_size, progress.stream_workers, progress.batch_size)
        offers = ranks.exchange(lambda: self._propose(progress, layout, is_same))
        lengths, windows, are_same = zip(*offers, strict=True)
        self._window = max(windows)

        known = [length for length in lengths if length is not None]
        usual_batches = max(known, default=_UNKNOWN_EPOCH_BATCHES)
        progress = progress.with_first_step(settings.draws_in(usual_batches))
        self._progress = self._with_rounds(progress, all(are_same))._replace(
            total=self.length, stream_workers=context.worker_count
        )
        if not (self._carries_on or is_nested):  # carrying on, the tasks say when an epoch begins
            variation = variation_of(context, progress)
            context.sampling.start_epoch(Request(progress.epoch, progress.order_seed, variation))
        return self._progress._replace(rounds=tuple(ranks.exchange(self._seek)))

    def _propose(
        self, progress: Progress, layout: Any, is_same: bool
    ) -> tuple[int | None, int, bool]:
        if progress.done and not is_same:
            then = (progress.world_size, progress.stream_workers, progress.batch_size)
            raise DdpsyncError(
                "an IterableDataset resumes by reading its epoch again, which takes the same "
                f"(ranks, num_workers, batch_size): the state has {then} and this job {layout}. "
                f"Match them, or start the next epoch with set_epoch({progress.epoch + 1})."
            )
        # After this many batches, every worker has delivered its first samples.
        window = -(-FIRST_SAMPLES // (layout[2] or 1)) * max(layout[1], 1)
        return declared_batches(self._context), window, is_same

    def _with_rounds(self, progress: Progress, is_same_layout: bool) -> Progress:
        offset = None
        if self._carries_on:
            offset = (
                progress.epoch * (self.length or 0) if progress.offset is None else progress.offset
            )
        if progress.rounds and is_same_layout and (self._carries_on or progress.done):
            return progress._replace(offset=offset)
        # Only a seed lets a rebuilt loader find the place at which the last one stopped.
        skips = self._settings.seed is not None and not progress.rounds
        start = 0 if skips else offset or 0
        return progress._replace(offset=offset, rounds=(Round(start, start),) * self._ranks.size)

    def _number(self) -> int:
        return (self._progress.offset or 0) + self._progress.done

    def _seek(self) -> Round:
        """Gets a reader to the next batch, by reading the stream again if none is there."""
        stored, target = self._progress.rounds[self._ranks.rank], self._number()
        kept = self._context.history.stream if self._carries_on else None
        if (
            kept
            and not kept.has_lost_worker
            and (*kept.round[:2], kept.number) == (*stored[:2], target)
        ):
            self._reader = kept
            return stored
        reader = self._open(stored)
        while reader.number < target:
            if self._read(reader.number) is not None:
                continue
            if not self._carries_on or reader.number == reader.round.start:
                break
            reader = self._open(Round(reader.round.number + 1, reader.number))
        found = reader.described(stored.samples or FIRST_SAMPLES)
        if self._checks and stored.digests and target > stored.start:
            is_as_long = (found.start, reader.number) == (stored.start, target)
            if not (is_as_long and (found.digests or {}).items() & stored.digests.items()):
                raise DdpsyncError(
                    "the IterableDataset gives other samples than before the checkpoint, so "
                    "resuming by reading it again would repeat some and lose others. Seed its "
                    "shuffle, as by set_epoch(). Or start afresh with a new Loader, or accept the "
                    "loss with check_data=False."
                )
        return found

    def _open(self, round_: Round) -> StreamReader:
        context, progress, rank = self._context, self._progress, self._ranks.rank
        variation = 0 if self._carries_on else variation_of(context, progress)
        base = self._seeds.shared if self._carries_on else progress.order_seed
        shared = derive_seed(base, "stream", variation, round_.number)
        own, is_persistent = (
            self._seeds.by_rank[rank],
            context.keeps_workers and not self._is_nested,
        )
        python, numpy, of_torch = (derive_seed(shared, each) for each in own)
        start = StreamStart(
            rank, self._ranks.size, shared, (python, numpy, of_torch), is_persistent, self._checks
        )
        seed = derive_seed(own[2]) if is_persistent else of_torch
        noise = None
        if progress.is_format_1:
            noise = derive_seed(progress.noise_seed or 0, "stream", rank)
            seed = derive_seed(progress.noise_seed or 0, rank)
        steps = self.length if self._carries_on and context.sampling.dataset_receivers else None
        tasks = StreamTasks(
            start,
            context.worker_count,
            noise,
            context.sampling.dataset_epoch,
            steps,
            round_.start,
            base,
        )
        if self._reader:
            self._reader.close()
        reader = self._reader = StreamReader(
            round_,
            tasks,
            lambda tasks: self._start_workers(tasks, seed, is_persistent),
        )
        if self._carries_on:
            context.history.stream = reader
        return reader

    def _read(self, number: int) -> Loaded | None:
        assert self._reader is not None
        step = self._loading.step
        if self._settings.training and step is not None:
            step = self._step_of(number - (self._progress.offset or 0))
        loaded = self._reader.read(step)
        if not self._context.worker_count:  # a stream may count its own epochs
            self._context.sampling.accept_changes()
        return loaded

    def _receive(self) -> Received | None:
        ranks, done, pads = self._ranks, self._progress.done, self._settings.tail is Tail.PAD
        loaded = self._read(self._number())
        if self._trains or pads or done == 0:
            dry = ranks.count(loaded is None)
        else:
            dry = 0 if loaded else ranks.size
        if self._trains:
            loaded = self._after_running_dry(loaded) if dry else loaded
        elif dry == ranks.size:
            self.length = None
            return None
        elif dry and done == 0:
            self._filler = self._borrow(loaded)
        if self._trains and loaded is None:
            self.length = None
            return None
        if self._checks:
            self._compare_first_samples(is_last=done + 1 == self.length and not self._carries_on)
        if loaded and pads and not loaded[0].error:
            self._filler = loaded
        header, batch = loaded or self._filler
        real, place = header.size if loaded else 0, done * ranks.size + ranks.rank
        return Received(header, batch, done, header.size, real, None, place)

    def _after_running_dry(self, loaded: Loaded | None) -> Loaded | None:
        """Ends the epoch, or has the ranks that have no batch start their streams again."""
        ranks, progress, number = self._ranks, self._progress, self._number()
        assert self._reader is not None
        own_round = self._reader.round
        are_dry, rounds = zip(*ranks.exchange(lambda: (loaded is None, own_round)), strict=True)
        gave_nothing = (
            is_dry and each.start == number for is_dry, each in zip(are_dry, rounds, strict=True)
        )
        self._refuse_empty(gave_nothing, is_restart=number > 0)
        if self._checks:
            self._compare_first_samples(is_last=True)
        have_finished = [
            is_dry or each.number for is_dry, each in zip(are_dry, rounds, strict=True)
        ]
        stops_at_first = self._settings.tail is Tail.DROP or progress.is_format_1
        if not self._carries_on and (stops_at_first or all(have_finished)):
            self._log_end(are_dry, rounds)
            return None
        if loaded is None:
            self._open(Round(own_round.number + 1, number))
            loaded = self._read(number)
        reader = self._reader
        are_empty, rounds = zip(
            *ranks.exchange(lambda: (loaded is None, reader.described())), strict=True
        )
        self._refuse_empty(are_empty, is_restart=True)
        self._progress = self._progress._replace(rounds=rounds)
        return loaded

    def _refuse_empty(self, are_empty: Iterable[bool], is_restart: bool) -> None:
        if not (ranks := list(itertools.compress(self._ranks.members, are_empty))):
            return
        self.is_exhausted = True
        if is_restart:
            raise DdpsyncError(
                f"the IterableDataset ran dry on rank(s) {ranks} before the epoch's end, and gave "
                "nothing when it was started again. Let it be read more than once, or pass "
                "drop_last=True, without steps_per_epoch=, to end the epoch with the first rank."
            )
        raise DdpsyncError(
            f"epoch {self._progress.epoch} is empty: the IterableDataset gives no batch to rank(s) "
            f"{ranks}. Give each rank a shard."
        )

    def _log_end(self, are_dry: tuple[bool, ...], rounds: tuple[Round, ...]) -> None:
        ranks, progress = self._ranks, self._progress
        assert self._reader is not None
        if all(are_dry) and not any(each.number for each in rounds):
            return
        # All rounds of a rank are about as long, so the first one ended at start / number.
        repeated = sum(progress.done - each.start // each.number for each in rounds if each.number)
        declared = declared_batches(self._context)
        left = ranks.exchange(
            lambda: None if declared is None else max(declared - progress.done, 0)
        )
        if repeated:
            outcome = f"ranks with shorter shards repeated {repeated} batches"
        else:
            amount = "batches" if None in left else f"{sum(filter(None, left))} batches"
            outcome = f"{are_dry.count(False)} of {ranks.size} ranks left {amount} unread"
        if ranks.rank == 0:
            logging.getLogger("ddpsync").warning(
                "ddpsync: epoch %d of a stream took %d steps, and %s.",
                *(progress.epoch, progress.done, outcome),
            )

    def _compare_first_samples(self, is_last: bool) -> None:
        """While a round is young, the ranks tell each other what it has started with."""
        reader, history = self._reader, self._context.history
        assert reader is not None
        age = self._number() + 1 - max(each.start for each in self._progress.rounds)
        is_due = self._settings.shard and not history.is_data_checked
        is_due = is_due and (is_last or age >= self._window)
        if age > self._window and not is_due:
            return
        offers = self._ranks.exchange(lambda: (reader.described(), reader.first_samples()))
        rounds, first_samples = zip(*offers, strict=True)
        self._progress = self._progress._replace(rounds=rounds)
        if is_due:
            self.is_exhausted = True  # unless the streams pass
            require_distinct_streams(self._ranks, first_samples)
            self.is_exhausted, history.is_data_checked = False, True

    def _borrow(self, loaded: Loaded | None) -> Loaded:
        """Another rank's batch, for a rank with none: DDP's first forward communicates."""
        header, batch = loaded or self._filler
        offers = self._ranks.exchange(lambda: (header.size, rebuild(batch, torch.device("cpu"))))
        size, batch = max(offers, key=lambda offer: offer[0])
        return Header(size=size), rebuild(batch, self._device)

    def _continue_after_peek(self, has_twin: bool) -> None:
        if has_twin:
            raise DdpsyncError(
                "two iterators that start together over one IterableDataset would give the same "
                "batches. Build a Loader for each."
            )

    def _close(self) -> None:
        if self._reader and not self._carries_on:
            self._reader.close()
        self._reader = None
