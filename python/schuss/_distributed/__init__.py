"""Many ranks. Only `ties`, `owners` and `collectives` are always imported: DTensor takes long to load."""
