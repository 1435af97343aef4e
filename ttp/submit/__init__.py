"""Puts a job on Slurm, Kubernetes or Ray. Each only starts tasks, and starts them again; `ttp task` does the rest."""
