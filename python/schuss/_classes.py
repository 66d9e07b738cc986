"""Optimizers pickled by release 0.1.0 name this module."""

from schuss._rules.classes import *  # noqa: F403
