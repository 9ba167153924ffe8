"""Keeps the training loaders' positions and Lightning's fit loop in line.

Lightning measures a loader only once, reads a batch ahead if it knows no length, and drops the
loaders' states between epochs. Each would lose data.
"""

import math
from typing import Any

from ddpsync.data.loader import Loader
from ddpsync.data.position import Progress
from ddpsync.data.sampling import known_length
from ddpsync.data.state import is_state
from ddpsync.integrations.lightning import checkpoint
from ddpsync.integrations.lightning.internals import loader_in, loaders_in, version_of


class Training:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._loaders: list[Loader] = []  # of the latest epoch
        self._states_between_epochs: list[Any] | None = None
        self._resumes_in_epoch = False
        self._follows_an_epoch = False
        self._is_first_batch = False
        # Each loader's progress after the latest read, and after the step before this one.
        self._read: list[Progress] = []
        self._before_step: list[Progress | None] = []

    def prepare(self, loader: Loader) -> None:
        loader.position.drive(True)
        loader.position.request(self._loop.epoch_progress.current.processed)

    def load_checkpoint(self, stored: dict[str, Any]) -> None:
        counts_saved_batch = version_of(self._trainer) >= "2.5"
        self._states_between_epochs = checkpoint.normalize(stored, counts_saved_batch)

    def start(self) -> None:
        loop = self._loop
        self._loaders = self._current_loaders()
        if not self._loaders:
            return
        for loader in self._loaders:
            loader.position.drive(True)
        self._follows_an_epoch = self._trainer.ckpt_path is not None
        if (states := self._states_between_epochs) is not None:
            self._states_between_epochs = None
            self._resume_between_epochs(states)
        else:
            # Lightning skips this if `estimated_stepping_batches` has set the loaders up early.
            loop._load_combined_loader_states()
        batches = loop.epoch_loop.batch_progress.current
        self._resumes_in_epoch = bool(loop.restarting and batches.ready)

    def _resume_between_epochs(self, states: list[Any]) -> None:
        loop, period = self._loop, self._trainer.reload_dataloaders_every_n_epochs
        stateful = (each for each in loop._combined_loader.flattened if hasattr(each, "state_dict"))
        for iterable, state in zip(stateful, states, strict=False):
            if (loader := loader_in(iterable)) is not None and is_state(state):
                loader.load_state_dict(state, strict=False)
            elif loop.restarting:
                iterable.load_state_dict(state)
        loop._restarting = loop.epoch_loop.restarting = False
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            if hasattr(each, "on_iteration_done"):  # from 2.5
                each.on_iteration_done()
        if period and loop.epoch_progress.current.processed % period == 0:
            # As in the run that was saved, the new loaders are to be built after that epoch.
            loop._last_train_dl_reload_epoch = -math.inf

    def start_epoch(self) -> None:
        """Runs after all hooks that may have read a loader or chosen its epoch."""
        loop, loaders = self._loop, self._current_loaders()
        if not loaders:
            return
        epoch, fetcher = loop.epoch_progress.current.processed, loop._data_fetcher
        earlier = self._loaders if len(self._loaders) == len(loaders) else loaders
        starts = [self._start_of(*pair, epoch) for pair in zip(loaders, earlier, strict=True)]
        # For a run's first epoch Lightning keeps the batch that it has read ahead at set-up.
        has_read_ahead = fetcher.length is None and (epoch == 0 or self._resumes_in_epoch)
        is_kept = has_read_ahead and all(map(_is_one_batch_into, loaders, starts))
        for loader, before, (wanted, last) in zip(loaders, earlier, starts, strict=True):
            if is_kept:
                loader.position.request(None)
                continue
            if self._follows_an_epoch:
                seeds = before.position.seeds if loader.settings.seed is None else None
                repeats = last and last.epoch == wanted and not self._resumes_in_epoch
                loader.position.restore(None if repeats else last, seeds)
            loader.position.request(wanted)
        if has_read_ahead and not is_kept:
            iter(fetcher)
        self._refresh_lengths()
        self._loaders, self._is_first_batch = loaders, True
        self._resumes_in_epoch, self._follows_an_epoch = False, True

    def _start_of(self, loader: Loader, before: Loader, epoch: int) -> tuple[int, Progress | None]:
        """The epoch that a loader is to start or finish, and the progress that it comes from."""
        last, requested = before.position.confirmed, loader.position.requested
        if last and self._resumes_in_epoch:
            return last.epoch, last
        if requested not in (None, epoch):  # a hook has chosen it
            return requested or 0, last
        if last and self._follows_an_epoch:  # a short loader among several is cycled
            return max(epoch, last.epoch + (last.done > 0)), last
        return epoch, last

    def note_read(self) -> None:
        self._read = [loader.position.current() for loader in self._loaders]

    def start_batch(self) -> None:
        fetcher, read_before = self._loop._data_fetcher, self._read
        if self._is_first_batch and fetcher.length is not None:
            self._is_first_batch = False
            self._refresh_lengths()  # a sampler's own length may have been wrong
            fetcher.done = fetcher.fetched >= fetcher.length
            self._loop.epoch_loop.batch_progress.is_last_batch = fetcher.done
        self.note_read()
        self._before_step = [loader.position.confirmed for loader in self._loaders]
        reads_ahead = fetcher.length is None and hasattr(fetcher, "batches")
        for loader, before, now in zip(self._loaders, read_before, self._read, strict=True):
            has_moved = (before.epoch, before.done) != (now.epoch, now.done)
            loader.position.confirm(before if reads_ahead and has_moved else now)

    def forget_failed_batch(self) -> None:
        """A checkpoint must not count a batch whose step has raised."""
        batches = self._loop.epoch_loop.batch_progress.current
        if batches.processed < batches.ready:
            for loader, progress in zip(self._loaders, self._before_step, strict=False):
                loader.position.confirm(progress)

    def _current_loaders(self) -> list[Loader]:
        return loaders_in(self._loop._combined_loader.flattened)

    def _refresh_lengths(self) -> None:
        """Has Lightning end this epoch, and validate, by the lengths that its loaders have now."""
        loop, trainer = self._loop, self._trainer
        if loop._data_fetcher.length is None:
            return
        limit, combined = trainer.limit_train_batches, loop._combined_loader
        for number, iterable in enumerate(combined.flattened):
            length = None if isinstance(limit, int) else known_length(iterable)
            share = math.inf if length is None else max(int(length * limit), 1)
            combined.limits[number] = limit if isinstance(limit, int) else share
        loop.max_batches = loop._data_fetcher.length = len(combined)
        by_share = isinstance(trainer.val_check_interval, float) and trainer.check_val_every_n_epoch
        if by_share and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(int(loop.max_batches * trainer.val_check_interval), 1)


def _is_one_batch_into(loader: Loader, start: tuple[int, Progress | None]) -> bool:
    (epoch, last), now = start, loader.position.progress
    done = last.done if last and last.epoch == epoch else 0
    return now is not None and (now.epoch, now.done) == (epoch, done + 1)
