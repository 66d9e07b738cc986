"""Optimizers pickled by release 0.1.0 name this module."""

from schuss._step.optimizer import Optimizer as Optimizer
