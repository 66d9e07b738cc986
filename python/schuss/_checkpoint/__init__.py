"""Saving and loading: state dicts, other optimizers' formats, and checkpoint folders."""
