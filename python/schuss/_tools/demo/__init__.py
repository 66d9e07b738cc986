"""A small GPT, its text, and a race between optimizers on it."""
