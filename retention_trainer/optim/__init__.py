"""The mathematics of sampled constraints. Imports torch and nothing else."""
