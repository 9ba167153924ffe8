"""The exceptions that ddpsync raises."""


class DdpsyncError(RuntimeError):
    """Names the leaf or rank at fault, the values found, and the fix."""


class ArgumentError(DdpsyncError, ValueError):
    """An argument is out of range, or does not go with another."""


class CommunicationError(DdpsyncError):
    """A collective failed or timed out. The process group cannot be used again."""

    @classmethod
    def from_backend(cls, rank: int, cause: object) -> "CommunicationError":
        return cls(
            f"rank {rank} lost contact with its group: another rank died, stalled or did not make "
            f"the same call. Look for the first error in the other ranks' logs. ({cause})"
        )


class BuildError(DdpsyncError, ImportError):
    """The C++ extension could not be compiled or loaded."""
