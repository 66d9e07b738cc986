"""The optimizer, and what drives the engine through one step."""
