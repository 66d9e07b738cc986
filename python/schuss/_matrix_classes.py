"""Optimizers pickled by release 0.1.0 name this module."""

from schuss._rules.matrix_classes import *  # noqa: F403
