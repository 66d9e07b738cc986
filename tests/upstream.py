"""Imports the training codebases that schuss is checked against."""

import importlib.util
import sys
from functools import cache
from unittest import mock

import pytest

# OLMo and OLMo-core import libraries for storage and data loading, which their optimizers never call.
_STORAGE = (
    *("boto3", "botocore", "botocore.config", "botocore.exceptions", "datasets", "bettermap"),
    *("cached_path", "cached_path.schemes", "google", "google.api_core", "google.api_core.retry"),
)


class _SchemeClient:
    recoverable_errors = ()


@cache
def import_upstream(name):
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    absent = {
        module: mock.MagicMock(SchemeClient=_SchemeClient) for module in _STORAGE if module not in sys.modules
    }
    sys.modules.update(absent)
    try:
        return importlib.import_module(name)
    finally:
        for module in absent:
            del sys.modules[module]
