"""Passing `set_epoch` on to a dataset or sampler, unless the user calls it there.

Note [Recording set_epoch]
A program that calls `set_epoch` itself is right under `DataLoader`, and must not be overridden. The
object cannot tell of such a call: it may keep the epoch anywhere, or be given the same one again.
So the method is wrapped on its class. The object stays as it is, and pickles and copies as before.
"""

import contextlib
import dataclasses
import functools
import inspect
import numbers
import weakref
from collections.abc import Callable
from typing import Any

import torch

_USUAL_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch", "epoch_idx")


@dataclasses.dataclass
class _Notes:
    """They belong to the object, which several loaders may share."""

    call: list[Any] | None = None  # the arguments of a call that no loader has seen yet
    attribute: int = 0  # under one of the usual names, as a loader last saw it
    epoch: int | None = None  # that the object is in, if that is known
    is_users: bool = False  # whether the user has chosen that epoch
    choices: int = 0  # that the user has made


_notes_by_id: dict[int, _Notes] = {}


class EpochReceiver:
    """An object that has `set_epoch`."""

    def __init__(self, target: Any, training: bool) -> None:
        self._target, self._training = target, training
        self._owner = getattr(target.set_epoch, "__self__", target)  # a wrapper may forward it
        self._notes = notes_of(self._owner)
        self._choices_met, self._latest_choice = 0, self._notes.choices
        method = inspect.getattr_static(type(self._owner), "set_epoch", None)
        if inspect.isfunction(method) and not hasattr(method, "records_calls"):
            type(self._owner).set_epoch = _recording(method)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._notes = notes_of(self._owner, self._notes)

    def chosen_epoch(self) -> int | None:
        """The epoch that the user has set since the last pass, if it can be read."""
        if (call := self._notes.call) is not None:
            return _as_epoch(call[0]) if len(call) == 1 else None
        epoch = self._read_attribute()
        return epoch if epoch != self._notes.attribute else None

    def offer(self, epoch: int) -> int | None:
        """Returns the epoch that the target is in now, or None if that is not known."""
        notes, chosen = self._notes, self.chosen_epoch()
        if notes.call is not None or chosen is not None:
            notes.epoch, notes.is_users, notes.choices = chosen, True, notes.choices + 1
        if notes.is_users and notes.choices != self._latest_choice:
            self._choices_met, self._latest_choice = self._choices_met + 1, notes.choices
        # One choice in training is a warm start. More of them are the program's way.
        elif not (notes.is_users and (self._choices_met > 1 or not self._training)):
            self.send(epoch)
        return notes.epoch

    def is_in(self, epoch: int) -> bool:
        return self._notes.epoch == epoch

    def send(self, epoch: int) -> None:
        self._target.set_epoch(epoch)
        self._notes.epoch, self._notes.is_users = epoch, False
        self.accept_changes()

    def choose(self, epoch: int) -> None:
        """Makes the user's call again, after the loader has needed other epochs."""
        self._target.set_epoch(epoch)

    def accept_changes(self) -> None:
        """What the target looks like now is a loader's doing, or its own."""
        self._notes.call, self._notes.attribute = None, self._read_attribute() or 0

    def hand_over(self) -> None:
        """The user has chosen an epoch on the loader, which is to pass it on."""
        self.accept_changes()
        self._notes.is_users, self._choices_met = False, 0

    def _read_attribute(self) -> int | None:
        """This shows an assignment, or a call from before the class was wrapped."""
        epochs = (_as_epoch(getattr(self._target, name, None)) for name in _USUAL_NAMES)
        return next((epoch for epoch in epochs if epoch is not None), None)


def receivers_among(targets: list[Any], training: bool) -> list[EpochReceiver]:
    return [EpochReceiver(each, training) for each in targets if _takes_an_epoch(each)]


def _takes_an_epoch(target: Any) -> bool:
    try:
        inspect.signature(getattr(target, "set_epoch", None)).bind(0)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def _as_epoch(value: Any) -> int | None:
    value = getattr(value, "value", value)  # of a multiprocessing.Value
    value = value.item() if torch.is_tensor(value) and value.numel() == 1 else value
    return int(value) if isinstance(value, numbers.Integral) and int(value) >= 0 else None


def notes_of(owner: Any, default: _Notes | None = None) -> _Notes:
    if id(owner) in _notes_by_id:
        return _notes_by_id[id(owner)]
    notes = default or _Notes()
    with contextlib.suppress(TypeError):  # an object with slots may take no weak reference
        weakref.finalize(owner, _notes_by_id.pop, id(owner), None)
        _notes_by_id[id(owner)] = notes
    return notes


def _recording(method: Callable[..., Any]) -> Callable[..., Any]:
    """See Note [Recording set_epoch]."""

    @functools.wraps(method)
    def set_epoch(self: Any, *arguments: Any, **named: Any) -> Any:
        result = method(self, *arguments, **named)
        notes_of(self).call = [*arguments, *named.values()]
        return result

    vars(set_epoch)["records_calls"] = True
    return set_epoch
