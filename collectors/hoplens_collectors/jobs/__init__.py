"""Slurm jobs and Kubernetes pods."""
