"""One module per suite; `harness` says what a module provides."""
