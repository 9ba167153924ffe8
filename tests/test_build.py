"""The first import on two nodes that share a folder, but not its locks."""

import fcntl
from pathlib import Path

import pytest

from ddpsync import _build


@pytest.fixture(autouse=True)
def node_local_locks(monkeypatch, tmp_path):
    monkeypatch.setenv("DDPSYNC_BUILD_DIR", str(tmp_path))
    monkeypatch.setattr(fcntl, "lockf", lambda file, operation: None)


def test_a_build_that_another_node_overtakes_uses_its_library(monkeypatch, tmp_path):
    def run(command, **options):
        """Stands for cmake and ninja. A second node does its whole build during the first's."""
        if "-C" in command:
            build = Path(command[-1])
            builds.append(build)
            if len(builds) == 1:
                _build.find_or_compile("0")
            assert builds[0].exists() == (build != builds[0])
            (build / "_C.so").write_text("built")
        return _build.subprocess.CompletedProcess(command, 0)

    builds = []
    monkeypatch.setattr(_build.subprocess, "run", run)
    assert _build.find_or_compile("0").read_text() == "built"
    assert len(builds) == 2 and not list(tmp_path.glob("*.build-*"))


def test_a_build_that_fails_alone_is_an_error(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(RuntimeError, match="did not compile"):
        _build.find_or_compile("0")
