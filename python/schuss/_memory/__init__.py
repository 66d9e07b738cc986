"""How much memory a rank needs to train a model, worked out from shapes alone."""
