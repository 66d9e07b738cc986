"""The benchmark. To add rows, add a module to `suites/`; `harness` says what it provides."""
