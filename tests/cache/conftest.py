import uuid

import pytest

from ddpsync import SharedCache


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


@pytest.fixture
def cache(path):
    return SharedCache(f"../any text/{uuid.uuid4()}", max_bytes=1 << 20, path=path)
