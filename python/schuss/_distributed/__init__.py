"""Many ranks. Only `ties` and `collectives` are imported by every optimizer: DTensor takes long to load."""
