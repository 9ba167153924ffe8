"""Lightning under the package name that DDPSYNC_LIGHTNING gives."""

import os
import warnings

import pytest

PACKAGE = os.environ.get("DDPSYNC_LIGHTNING", "lightning.pytorch")

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    lightning = pytest.importorskip(PACKAGE)
    environments = pytest.importorskip(f"{PACKAGE}.plugins.environments")
