"""Optimizers pickled by release 0.1.0 name this module."""

from schuss._distributed.process_groups import ProcessGroups

Ties = ProcessGroups
