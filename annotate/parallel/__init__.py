"""Parallel execution of independent jobs, in local processes or on a dask cluster."""
