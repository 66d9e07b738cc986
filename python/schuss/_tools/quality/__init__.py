"""The study of what each storage format does to the loss."""
