"""Makes ranks agree on what they share, differ in the rest, and move only what they use."""

from ddpsync.cache.shared_cache import SharedCache
from ddpsync.core.distributions import Bernoulli, Broadcast, Choice, Computed, Shuffled, Uniform
from ddpsync.core.launch import Process, init
from ddpsync.core.loading import current_properties
from ddpsync.core.ranks import broadcast
from ddpsync.core.reduction import all_reduce
from ddpsync.core.spec import Spec
from ddpsync.core.sync import sync_and_trim
from ddpsync.core.trimming import trim
from ddpsync.data.failures import Failure
from ddpsync.data.loader import Loader
from ddpsync.diagnosis.audit import AuditReport, audit
from ddpsync.diagnosis.findings import Finding
from ddpsync.diagnosis.monitor import Monitor
from ddpsync.diagnosis.report import StepReport
from ddpsync.errors import ArgumentError, BuildError, CommunicationError, DdpsyncError

__version__ = "0.3.0"
__all__ = [
    "ArgumentError",
    "AuditReport",
    "Bernoulli",
    "Broadcast",
    "BuildError",
    "Choice",
    "CommunicationError",
    "Computed",
    "DdpsyncError",
    "Failure",
    "Finding",
    "Loader",
    "Monitor",
    "Process",
    "SharedCache",
    "Shuffled",
    "Spec",
    "StepReport",
    "Uniform",
    "all_reduce",
    "audit",
    "broadcast",
    "current_properties",
    "init",
    "sync_and_trim",
    "trim",
]
