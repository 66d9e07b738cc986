"""Many ranks. DTensor takes long to import, so a run in one process imports only `collectives`, `dtensors`,
`owners` and `process_groups`, which do without it."""
