"""Passing `set_epoch` on to a dataset or sampler, unless the user has called it there."""

import numbers
from typing import Any

import torch

_USUAL_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch", "epoch_idx")


class EpochReceiver:
    """An object with `set_epoch`. A direct call of that shows in the object's attributes."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._epoch = 0  # as this loader left it, if it has a usual name
        self._integers = self._read_integers()
        self._watched: set[str] = set()  # the integers that `set_epoch` is known to change

    def chosen_epoch(self) -> int | None:
        """The epoch that the user has set since the last pass, if it can be read."""
        epoch = self._read_epoch()
        return epoch if epoch is not None and epoch >= 0 and epoch != self._epoch else None

    def send(self, epoch: int) -> int | None:
        """Returns the epoch that the target is in now, or None if that is not known."""
        if (chosen := self.chosen_epoch()) is not None:
            return chosen
        if self._read_epoch() is None and self._changed() & (self._watched or self._changed()):
            return None
        self._integers = self._read_integers()
        self._target.set_epoch(epoch)
        self._watched |= self._changed()
        self.accept_changes()
        return epoch

    def accept_changes(self) -> None:
        """What the target looks like now is the loader's doing, or its own."""
        self._integers = self._read_integers()
        self._epoch = self._read_epoch() or 0

    def _read_epoch(self) -> int | None:
        for name in _USUAL_NAMES:
            value = getattr(self._target, name, None)
            if isinstance(value, numbers.Integral) or (torch.is_tensor(value) and value.ndim == 0):
                return int(value)
        return None

    def _read_integers(self) -> dict[str, int]:
        attributes = getattr(self._target, "__dict__", {})
        return {name: value for name, value in attributes.items() if type(value) is int}

    def _changed(self) -> set[str]:
        return {name for name, _ in self._read_integers().items() - self._integers.items()}
