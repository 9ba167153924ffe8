"""`audit`: do the ranks differ where they should, and agree where they should?"""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from ddpsync.core.arguments import as_integer, as_patterns
from ddpsync.core.ranks import Group, Ranks
from ddpsync.core.spec import COUNT
from ddpsync.data.loader import Loader
from ddpsync.diagnosis.findings import CHECKS, Finding, Observations, gaps
from ddpsync.diagnosis.observation import observe
from ddpsync.diagnosis.snapshot import find_iterator
from ddpsync.errors import DdpsyncError


@dataclasses.dataclass(frozen=True)
class AuditReport:
    """What `audit` has found. It is the same on every rank, and prints as text.

    Attributes:
        findings: The faults. `ok` is true if there are none.
        unchecked: What could not be checked, and why.
        scope: How much was run.
    """

    findings: list[Finding]
    unchecked: list[str]
    scope: str

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        count = len(self.findings)
        lines = [
            f"ddpsync audit of {self.scope}: {count or 'no'} finding{'' if count == 1 else 's'}"
        ]
        for finding in self.findings:
            lines += ["", f"{finding.kind}: {finding.evidence}.", f"  Fix: {finding.fix}"]
        if self.unchecked:
            lines += ["", "Not checked:", *(f"  - {gap}" for gap in self.unchecked)]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="    ") for line in lines)


def audit(
    loader: Iterable[Any],
    epochs: int = 2,
    *,
    batches: int | None = None,
    properties: Iterable[str] = (),
    group: Group = None,
) -> AuditReport:
    """Runs the start of a few epochs and compares the ranks. Every rank calls it.

    Args:
        loader: Any loader. It and the global generators are left as they were.
        epochs: How many epochs to compare.
        batches: The most batches to run in each. The default is 32. Where only the samples'
            contents can show an overlap, it then goes on to 2,048 samples, if they load quickly.
        properties: Keys of the batch that should agree between ranks, besides `no_recycling_iters`.
        group: The data-parallel ranks. The default is all of them.

    >>> from torch.utils.data import DataLoader
    >>> [finding.kind for finding in audit(DataLoader(range(10))).findings]
    ['same-order']
    """
    epochs = as_integer("epochs", epochs, least=1)
    batches = None if batches is None else as_integer("batches", batches, least=1)
    if isinstance(loader, Iterator):
        raise DdpsyncError("auditing an iterator would use up its batches. Pass the loader itself.")
    loader = inspect.unwrap(loader)  # type: ignore[arg-type]
    names = [COUNT, *as_patterns(properties)]
    if isinstance(loader, Loader):
        names += [name for name in (loader.spec.names if loader.spec else ()) if name not in names]
        if loader.is_stream and loader.settings.carries_on:  # its next epoch is far into the stream
            epochs = 1

    ranks = Ranks.of(group)
    offers = ranks.exchange(lambda: ((epochs, batches), find_iterator(loader)))
    limits, iterators = zip(*offers, strict=True)
    ranks.require_equal("the numbers of epochs and batches", limits, "Pass the same.")
    if iterator := next(filter(None, iterators), None):
        gap = (
            f"everything: the loader reads from a {iterator}, which a run would use up. Audit one "
            "that makes it anew in __iter__, or that has a list in its place."
        )
        return AuditReport([], [gap], "no batches")

    own = observe(loader, epochs, batches, names, ranks)
    seen = Observations(dict(zip(ranks.members, ranks.exchange(lambda: own), strict=True)))
    most = max(epoch.batches_run for _, _, epoch in seen.runs())
    return AuditReport(
        [finding for check in CHECKS if (finding := check(seen))],
        list(gaps(seen, names)),
        f"{ranks.size} rank(s), {epochs} epoch(s), up to {most} batches each",
    )
