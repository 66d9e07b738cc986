"""A fused optimizer engine for training language models, with a drop-in PyTorch front end."""
