"""From a user's torch function to the header text of a pointwise rule."""
