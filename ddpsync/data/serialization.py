"""Pickles a value without its bulk. See Note [Payload] in csrc/data/payload.h."""

import copyreg
import io
import operator
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from ddpsync import _C

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)


# Some versions of Python let an instance set these two hooks only if its class has them.
class _Pickler(ForkingPickler):
    persistent_id: Any = None

    def __init__(self, skeleton: io.BytesIO, payload: _C.Payload, sizes: list[int] | None) -> None:
        self.persistent_id = payload.take
        super().__init__(skeleton, 4)  # under protocol 5, read-only arrays stay read-only
        if sizes is None:
            self.dispatch_table = copyreg.dispatch_table
            return
        reducers: Any = self.dispatch_table
        share = reducers[torch.UntypedStorage]

        def note_and_share(storage: torch.UntypedStorage) -> Any:
            sizes.append(storage.nbytes())
            return share(storage)

        reducers[torch.UntypedStorage] = note_and_share


class _Unpickler(pickle.Unpickler):
    persistent_load: Any = None

    def __init__(self, skeleton: bytes, pieces: list[Any]) -> None:
        self.persistent_load = pieces.__getitem__
        super().__init__(io.BytesIO(skeleton))


class _Reduced:
    """Is pickled as whatever `reduce` returns when the pickler gets to it."""

    def __init__(self, reduce: Callable[[], tuple[Any, ...]]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce()


def _with_movables_on_host(batch: Any, payload: _C.Payload) -> Any:
    """An object's own `to` decides which of its tensors go to the GPU, so the upload leaves them.

    Such objects are pickled ahead of the batch, and all tensors up to there are theirs.
    """
    if not (movables := payload.find_movables(batch)):
        return batch

    def end_of_movables() -> tuple[Any, ...]:
        payload.keep_on_host()
        return tuple, ()

    return _Reduced(lambda: (operator.getitem, ((movables, _Reduced(end_of_movables), batch), -1)))


def serialize(
    value: Any, *, shared_storages: list[int] | None = None, for_gpu: bool = False
) -> tuple[_C.Payload, bytes]:
    """Returns the payload and the skeleton, which is empty if the value is a single piece.

    With `shared_storages`, tensors that are no pieces travel as multiprocessing's handles, which
    open only once and only while their sender lives. The list receives their sizes.
    """
    payload, skeleton = _C.Payload(), io.BytesIO()
    if payload.take(value) is None:
        pickler = _Pickler(skeleton, payload, shared_storages)
        pickler.dump(_with_movables_on_host(value, payload) if for_gpu else value)
    return payload, skeleton.getvalue()


def deserialize(skeleton: bytes, pieces: list[Any]) -> Any:
    if not pieces:
        return pickle.loads(skeleton)
    return _Unpickler(skeleton, pieces).load() if skeleton else pieces[0]
