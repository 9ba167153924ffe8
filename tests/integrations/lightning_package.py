"""Lightning under the package name that DDPSYNC_LIGHTNING gives."""

import importlib
import os
import warnings

import pytest

PACKAGE = os.environ.get("DDPSYNC_LIGHTNING", "lightning.pytorch")

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # A version that was asked for must not be skipped.
    load = importlib.import_module if "DDPSYNC_LIGHTNING" in os.environ else pytest.importorskip
    lightning, environments = load(PACKAGE), load(f"{PACKAGE}.plugins.environments")
