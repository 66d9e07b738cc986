"""What the commands `bench`, `demo` and `quality` run."""
