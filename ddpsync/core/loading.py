"""What a `Loader` tells the dataset, `collate_fn` and the step about their batch."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch.utils.data import get_worker_info

from ddpsync.core.spec import Spec
from ddpsync.errors import DdpsyncError

NO_STEP_IN_STREAM = (
    "a worker of an IterableDataset cannot know which step its batch will reach. Pass spec= to "
    "ddpsync.Loader, which then draws and trims in the main process."
)


class Loading(NamedTuple):
    """It alone decides where a loader's spec is applied: while loading, afterwards or both."""

    spec: Spec | None
    step: int | None  # unknown in the workers of an IterableDataset
    training: bool

    @property
    def trims_now(self) -> bool:
        """Whether the count is known while the batch is being built."""
        spec = self.spec
        return bool(spec and self.step is not None and spec.recycles not in spec.broadcast_names)

    @property
    def syncs_later(self) -> bool:
        """Whether the main process has to supply values, by the step or from the source rank."""
        return bool(self.spec and (self.step is None or self.spec.broadcast_names))


current: contextvars.ContextVar[Loading | None] = contextvars.ContextVar("loading", default=None)


Properties = Callable[[], dict[str, Any]]


class Pass(Protocol):
    is_exhausted: bool

    @property
    def is_finished(self) -> bool: ...

    def properties_at_step(self) -> Properties | None: ...


# For each loader with a spec, the pass that has delivered last, in the order of their starts.
_passes: "weakref.WeakKeyDictionary[Any, weakref.ref[Pass]]" = weakref.WeakKeyDictionary()
# A framework knows better which batches its step is on. The last of these answers.
frameworks: list[Callable[[], list[Properties | None]]] = []
_REQUIRED: Any = object()


def note_delivery(loader: Any, by: Pass) -> None:
    if _passes.get(loader) is not (reference := weakref.ref(by)):
        _passes.pop(loader, None)
        _passes[loader] = reference


def current_properties(default: Any = _REQUIRED) -> Any:
    """Returns the shared properties of a batch of a `Loader`, as a dict of Python values.

    In a dataset or `collate_fn` that is the batch being built. In the training loop it is the
    batch that the step is on.

    Args:
        default: What to return outside any `Loader` that has a spec, in place of an error.
    """
    if (loading := current.get()) and loading.spec:
        if loading.step is None and loading.training:
            raise DdpsyncError(NO_STEP_IN_STREAM)
        return loading.spec.draw(loading.step or 0, loading.training)
    found = [] if loading or get_worker_info() else list(filter(None, _at_step()))
    if len(found) > 1:
        raise DdpsyncError(
            f"{len(found)} Loaders with a spec are in the middle of a pass, so it is not clear "
            "whose properties are meant. Call current_properties() on the loader itself."
        )
    if not found and default is _REQUIRED:
        raise DdpsyncError(
            "current_properties() works in the dataset, the collate_fn and the loop of a "
            "ddpsync.Loader that has spec=. Elsewhere, pass it a default."
        )
    return found[0]() if found else default


def _at_step() -> list[Properties | None]:
    if frameworks and (known := frameworks[-1]()):
        return known
    live = [
        each for ref in _passes.values() if (each := ref()) is not None and not each.is_exhausted
    ]
    # A loop that stops at len(loader) never exhausts its iterator.
    unfinished = [each for each in live if not each.is_finished]
    return [each.properties_at_step() for each in unfinished or live[-1:]]
