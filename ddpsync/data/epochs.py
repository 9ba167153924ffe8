"""Passing `set_epoch` on to a dataset or sampler, unless the user has called it there.

A call of the user's shows in the object's attributes, which are compared with how a loader last
left them. Several loaders may share an object, so those notes belong to the object.
"""

import contextlib
import dataclasses
import numbers
import weakref
from typing import Any

import torch

_USUAL_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch", "epoch_idx")


@dataclasses.dataclass
class _Notes:
    integers: dict[str, int]
    epoch: int = 0  # under one of the usual names
    sent: int | None = None  # by a loader, the last time
    watched: set[str] = dataclasses.field(default_factory=set)  # what `set_epoch` has changed


_notes_by_id: dict[int, _Notes] = {}


class EpochReceiver:
    """An object that has `set_epoch`."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._notes = _notes_by_id.get(id(target)) or _Notes(self._read_integers())
        if id(target) not in _notes_by_id:
            with contextlib.suppress(TypeError):  # an object with slots may take no weak reference
                weakref.finalize(target, _notes_by_id.pop, id(target), None)
                _notes_by_id[id(target)] = self._notes

    def chosen_epoch(self) -> int | None:
        """The epoch that the user has set since the last pass, if it can be read."""
        epoch = self._read_epoch()
        return epoch if epoch is not None and epoch >= 0 and epoch != self._notes.epoch else None

    def offer(self, epoch: int) -> int | None:
        """Returns the epoch that the target is in now, or None if that is not known."""
        notes, changed = self._notes, self._changed()
        if (chosen := self.chosen_epoch()) is not None:
            notes.sent = chosen
        elif self._read_epoch() is None and changed & (notes.watched or changed):
            notes.sent = None
        else:
            self.send(epoch)
        return notes.sent

    def is_in(self, epoch: int) -> bool:
        return self._notes.sent == epoch

    def send(self, epoch: int) -> None:
        self.accept_changes()
        self._target.set_epoch(epoch)
        self._notes.sent = epoch
        self._notes.watched |= self._changed()
        self.accept_changes()

    def accept_changes(self) -> None:
        """What the target looks like now is a loader's doing, or its own."""
        self._notes.integers, self._notes.epoch = self._read_integers(), self._read_epoch() or 0

    def _read_epoch(self) -> int | None:
        for name in _USUAL_NAMES:
            value: Any = getattr(self._target, name, None)
            if isinstance(value, numbers.Integral) or (torch.is_tensor(value) and value.ndim == 0):
                return int(value)
        return None

    def _read_integers(self) -> dict[str, int]:
        attributes = getattr(self._target, "__dict__", {})
        return {name: value for name, value in attributes.items() if type(value) is int}

    def _changed(self) -> set[str]:
        return {name for name, _ in self._read_integers().items() - self._notes.integers.items()}


def receivers_among(targets: list[Any]) -> list[EpochReceiver]:
    return [EpochReceiver(each) for each in targets if callable(getattr(each, "set_epoch", None))]
