"""`audit`: do the ranks differ where they should, and agree where they should?"""

import dataclasses
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from ddpsync.core.arguments import as_integer, as_patterns
from ddpsync.core.ranks import Group, Ranks
from ddpsync.core.spec import COUNT
from ddpsync.diagnosis.findings import CHECKS, Ranked, sees_indices
from ddpsync.diagnosis.observe import MOST_INDICES, observe
from ddpsync.errors import DdpsyncError


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault that `audit` has found.

    Attributes:
        kind: Its name, such as `same-data`.
        evidence: What the ranks saw.
        fix: What to change.
    """

    kind: str
    evidence: str
    fix: str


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
    batches: int = 32,
    properties: Iterable[str] = (),
    group: Group = None,
) -> AuditReport:
    """Runs at most `batches` batches an epoch and compares the ranks. Every rank calls it.

    Args:
        loader: Any loader. Its position and the global generators are left as they were.
        epochs: How many epochs to compare.
        batches: The most batches to run in each.
        properties: Keys of the batch that should agree between ranks, besides `no_recycling_iters`.
        group: The data-parallel ranks. The default is all of them.

    >>> from torch.utils.data import DataLoader
    >>> [finding.kind for finding in audit(DataLoader(range(10))).findings]
    ['same-order']
    """
    epochs, batches = as_integer("epochs", epochs, least=1), as_integer("batches", batches, least=1)
    if isinstance(loader, Iterator):
        raise DdpsyncError("auditing an iterator would use up its batches. Pass the loader itself.")
    names = [COUNT, *as_patterns(properties)]
    ranks = Ranks.of(group)
    observations = ranks.exchange(lambda: observe(loader, epochs, batches, names, ranks.size))
    ranks.require_equal(
        "the numbers of epochs", [len(seen.epochs) for seen in observations], "Pass the same."
    )
    ranked = dict(zip(ranks.members, observations, strict=True))
    findings = [
        Finding(kind, evidence, fix)
        for kind, (check, fix) in CHECKS.items()
        if (evidence := check(ranked))
    ]
    scope = f"{ranks.size} rank(s), {epochs} epoch(s), up to {batches} batches each"
    return AuditReport(findings, list(_gaps(ranked, names)), scope)


def _gaps(ranks: Ranked, names: list[str]) -> Iterator[str]:
    first = next(iter(ranks.values()))
    epochs = [epoch for seen in ranks.values() for epoch in seen.epochs]
    if len(ranks) == 1:
        yield "differences between ranks: there is only one. Run the audit under your launcher."
    if len(first.epochs) == 1:
        yield "same-order: it takes two epochs."
    if not sees_indices(ranks):
        yield (
            f"missed-data: the indices are hidden or number over {MOST_INDICES:,}, so samples were "
            "compared by content, which random augmentation disguises."
        )
    elif first.samples is None or first.has_replacement:
        yield "missed-data: an epoch of this loader is not meant to cover the dataset."
    if any(epoch.steps is None for epoch in epochs):
        yield "unequal-steps beyond the batches that were run: the loader has no length."
    if not first.is_spied_on:
        yield "same-randomness, unless a leaf is pure noise: this loader's dataset is out of reach."
    found = {name for epoch in epochs for held in epoch.properties for name in held}
    if missing := [name for name in names if name not in found]:
        yield f"properties-differ for {', '.join(map(repr, missing))}: not a key of the batches."
