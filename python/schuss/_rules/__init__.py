"""The built-in rules as classes, and the decorators that add users' rules."""
