"""The callback's hooks for one call of `fit`, `validate`, `test` or `predict`."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from ddpsync import _C
from ddpsync.core import loading
from ddpsync.data.loader import Loader
from ddpsync.data.plan import Tail
from ddpsync.diagnosis.monitor import Watched
from ddpsync.errors import DdpsyncError
from ddpsync.integrations.lightning.internals import loader_in, loaders_in, version_of, wrap_method
from ddpsync.integrations.lightning.steps import Step, properties_at_step
from ddpsync.integrations.lightning.training import Training

OLDEST = "2.2"


def attach(trainer: Any) -> "Hooks | Refusal":
    return Hooks(trainer) if version_of(trainer) >= OLDEST else Refusal(trainer)


class Hooks:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._training = Training(trainer)
        self._step: Step | None = None
        # Weak, so that a reloaded loader takes its workers with it.
        self._own_tails: weakref.WeakKeyDictionary[Loader, Tail] = weakref.WeakKeyDictionary()
        self._for_training: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._undo = undo = contextlib.ExitStack()
        at_step = functools.partial(properties_at_step, trainer)
        loading.frameworks.append(at_step)
        undo.callback(loading.frameworks.remove, at_step)
        wrap_method(undo, trainer._data_connector, "_prepare_dataloader", self._prepare)
        wrap_method(undo, trainer.fit_loop, "advance", self._advance)
        wrap_method(undo, trainer.predict_loop, "_get_batch_indices", _batch_indices)
        epoch_loop = trainer.fit_loop.epoch_loop
        wrap_method(undo, epoch_loop, "on_run_start", self._start_reading)
        for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            log = functools.partial(self._log, loop._results)
            wrap_method(undo, loop._results, "update_metrics", log)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer.state.fn == "fit":
            self._training.load_checkpoint(checkpoint)

    def on_train_start(self) -> None:
        self._for_training.update(loaders_in(self._trainer.fit_loop._combined_loader.flattened))
        self._training.start()

    def on_train_batch_start(self, batch: Any, number: int) -> None:
        self._training.start_batch()
        iterables = self._trainer.fit_loop._combined_loader.flattened
        loaders = loaders_in(iterables)
        self._step = Step(loaders[0], number) if loaders else None
        if self._step and len(iterables) > 1:
            self._step.weight = 1.0  # the other loaders' batches are no filler

    def on_validation_start(self) -> None:
        for loader in loaders_in(self._trainer._active_loop._combined_loader.flattened):
            self._prepare_to_evaluate(loader)  # unless ddpsync was imported in time for _prepare

    def on_validation_batch_start(self, batch: Any, number: int, dataloader_idx: int = 0) -> None:
        loop = self._trainer._active_loop
        loader = loader_in(loop._combined_loader.flattened[dataloader_idx])
        self._step = None if loader is None else Step(loader, number)
        if self._step:
            self._step.start_evaluating(self._trainer.model, loop.max_batches[dataloader_idx])

    def on_validation_batch_end(self, *arguments: Any) -> None:
        if self._step:
            self._step.end()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_exception(self, error: BaseException) -> None:
        self._training.forget_failed_batch()
        self.teardown()

    def teardown(self, stage: str | None = None) -> None:
        self._undo.close()
        for loader in self._for_training:
            loader.position.drive(False)
        for loader, tail in self._own_tails.items():
            loader.set_tail(tail)

    def _prepare(self, prepare: Callable[..., Any], iterable: Any, shuffle: bool, mode: Any) -> Any:
        if (loader := loader_in(iterable)) is None:
            if isinstance(iterable, Watched):  # or a DataLoader inside would not be sharded
                iterable.watched = prepare(iterable.watched, shuffle=shuffle, mode=mode)
        elif mode == "train":
            loader.set_tail(self._own_tails.pop(loader, loader.settings.tail))
            self._for_training.add(loader)
            self._training.prepare(loader)
        else:
            self._prepare_to_evaluate(loader)
        return prepare(iterable, shuffle=shuffle, mode=mode)

    def _prepare_to_evaluate(self, loader: Loader) -> None:
        """A batch's mean cannot leave a repeated sample out, so filler comes in whole batches."""
        trainer, tail = self._trainer, loader.settings.tail
        if loader in self._for_training:
            return
        stage = "predict" if trainer.predicting else "test" if trainer.testing else "val"
        limit = getattr(trainer, f"limit_{stage}_batches")
        # A share of unequal lengths can be no batch on one rank alone. It never reaches filler.
        is_share = isinstance(limit, float) and limit < 1
        if loader.training:
            is_in_lockstep = bool(loader.spec and loader.spec.broadcast_names)
            wanted = Tail.LEAVE if trainer.predicting and not is_in_lockstep else Tail.PAD
        else:
            wanted = self._own_tails.get(loader, tail)
        if (wanted := Tail.PAD if is_share else wanted) is not tail:
            self._own_tails.setdefault(loader, tail)
            loader.set_tail(wanted)

    def _advance(self, advance: Callable[[], None]) -> None:
        self._training.start_epoch()
        advance()

    def _start_reading(self, start: Callable[[Any], None], fetcher: Any) -> None:
        start(fetcher)
        self._training.note_read()

    def _log(self, results: Any, update: Callable[..., None], *arguments: Any) -> None:
        if self._step and results.batch is not None:
            self._step.log(results, update, *arguments)
        else:
            update(*arguments)


class Refusal:
    """Stands in for the hooks under a Lightning that is too old for them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_start(self) -> None:
        trainer = self._trainer
        training = getattr(trainer.train_dataloader, "loaders", trainer.train_dataloader)
        others = trainer.val_dataloaders, trainer.test_dataloaders, trainer.predict_dataloaders
        if loaders_in(
            getattr(each, "loader", each) for _, each in _C.named_leaves([training, others])
        ):
            raise DdpsyncError(
                f"ddpsync.Loader needs Lightning {OLDEST} or later, and this is "
                f"{version_of(trainer)}. Upgrade it, or keep a DataLoader and call "
                "ddpsync.sync_and_trim in the training step."
            )

    on_validation_start = on_test_start = on_predict_start = on_train_start


def _batch_indices(original: Callable[[Any], Any], iterable: Any) -> Any:
    """For `BasePredictionWriter`. Lightning looks up only the batch that it is at."""
    loader = loader_in(iterable)
    latest = () if loader is None else loader.latest_batches
    return {info.number: info.indices for info in latest if info.indices} or original(iterable)
