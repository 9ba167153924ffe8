"""A process group as ddpsync uses it. With no group, this process is the only rank."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from ddpsync import _C, _torch_private
from ddpsync.core.arguments import as_device, as_integer
from ddpsync.core.launch import launched_world_size
from ddpsync.errors import CommunicationError, DdpsyncError

T = TypeVar("T")
Group = dist.ProcessGroup | None
_CPU = torch.device("cpu")


class Ranks:
    """One object a group, which also remembers what that group has agreed on."""

    def __init__(self, group: Group) -> None:
        # Weak, or destroy_process_group() could not close the group.
        self._group: Callable[[], Group] = weakref.ref(group) if group else lambda: None
        self.members: list[int] = dist.get_process_group_ranks(group) if group else [0]
        self.rank: int = group.rank() if group else 0
        self.size = len(self.members)
        self._has_host_backend = not group or _torch_private.has_cpu_backend(group)
        self._bound_device = group.bound_device_id if group else None
        self.checked_specs: set[str] = set()
        self.default_spec: object = None  # of the latest call that had a step and no spec
        self.calls: dict[str, int] = {}  # by spec, for draws without a step

    @staticmethod
    def of(group: Group, *, needs_others: bool = True) -> "Ranks":
        if group is None and (group := dist.group.WORLD) is None:
            if needs_others and (announced := launched_world_size()) > 1:
                raise DdpsyncError(
                    f"the environment says that this is one of {announced} ranks, but there is no "
                    "process group. Initialise it first, with ddpsync.init() or "
                    "torch.distributed.init_process_group()."
                )
            return ALONE
        if not isinstance(group, dist.ProcessGroup):
            raise DdpsyncError(
                f"group={group!r} is not a process group that this rank belongs to. "
                "Make the call only on the group's members."
            )
        if (ranks := _known.get(group)) is None:
            ranks = _known[group] = Ranks(group)
        return ranks

    @property
    def global_rank(self) -> int:
        return self.members[self.rank]

    def root(self, src: int | None) -> int:
        """The rank within the group of the global rank `src`."""
        if src is None:
            return 0
        if as_integer("src", src) not in self.members:
            raise DdpsyncError(
                f"src={src} is not in the group. Pass one of the global ranks {self.members}."
            )
        return self.members.index(src)

    def broadcast(self, tree: T, root: int, problem: str = "") -> T:
        """Raises `problem`, if any, after taking part. The source's is raised on every rank."""
        group = self._group() if self.size > 1 else None
        with _Waiting(self.global_rank, _C.CollectiveError):
            return _C.broadcast(tree, problem, group, root, self.members[root], self._device())

    def exchange(self, compute: Callable[[], T]) -> list[T]:
        """Returns every rank's `compute()`. If one of them raises, all ranks do."""
        if self.size == 1:
            return [compute()]
        failure = None
        try:
            outcome: tuple[Any, str] = (compute(), "")
        except Exception as error:
            failure, outcome = error, (None, describe(error))
        outcomes: list[Any] = [None] * self.size
        with self._collective():
            dist.all_gather_object(outcomes, outcome, group=self._group())
        if failure:
            raise failure
        for member, (_, problem) in zip(self.members, outcomes, strict=True):
            if problem:
                raise DdpsyncError(f"rank {member} failed with {problem}")
        return [value for value, _ in outcomes]

    def share(self, value: T) -> T:
        """Returns the first rank's `value`, which may be large."""
        box = [value]
        if self.size > 1:
            with self._collective():
                dist.broadcast_object_list(box, src=self.members[0], group=self._group())
        return box[0]

    def count(self, flag: bool) -> int:
        """The number of ranks whose flag is set."""
        if self.size == 1:
            return int(flag)
        with self._collective():
            total = torch.tensor([int(flag)], device=self._device())
            dist.all_reduce(total, group=self._group())
            return int(total)

    def require_equal(self, what: str, values: Sequence[Any], fix: str) -> None:
        for member, value in zip(self.members, values, strict=True):
            if value != values[0]:
                raise DdpsyncError(
                    f"{what} differ between ranks: rank {self.members[0]} has {values[0]} and "
                    f"rank {member} has {value}. {fix}"
                )

    def _device(self) -> torch.device:
        return (
            _CPU
            if self._has_host_backend or self.size == 1
            else as_device(self._bound_device or "cuda")
        )

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        # A side stream keeps host values from waiting for the kernels that the caller has queued.
        stream = None if self._has_host_backend else side_stream(self._device())
        on_stream = torch.cuda.stream(stream) if stream else contextlib.nullcontext()
        with _Waiting(self.global_rank, RuntimeError), on_stream:
            yield


# Called with True before each collective of ours and False after it, so that Monitor can time them.
wait_listeners: list[Callable[[bool], None]] = []


class _Waiting:
    """Surrounds a collective, whose backend fails with `failure`."""

    def __init__(self, rank: int, failure: type[Exception]) -> None:
        self._rank, self._failure = rank, failure

    def __enter__(self) -> None:
        for listener in wait_listeners:
            listener(True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for listener in wait_listeners:
            listener(False)
        if isinstance(error, self._failure):
            raise CommunicationError.from_backend(self._rank, error) from None


ALONE = Ranks(None)
_known: weakref.WeakKeyDictionary[dist.ProcessGroup, Ranks] = weakref.WeakKeyDictionary()


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def broadcast(tree: T, src: int | None = None, group: Group = None) -> T:
    """Returns the source rank's small tensors, numbers, strings and Nones, by one collective.

    Every rank passes a tree with the same keys, shapes and dtypes. `src` is a global rank.

    >>> broadcast({"stage": "finetune", "scale": torch.tensor(2.0)})
    {'stage': 'finetune', 'scale': tensor(2.)}
    """
    if get_worker_info() is not None:
        raise DdpsyncError("a DataLoader worker cannot broadcast. Call it in the training step.")
    ranks = Ranks.of(group)
    return ranks.broadcast(tree, ranks.root(src))
