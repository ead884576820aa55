"""Runs a sweep on a Slurm cluster, with a job for each release."""
