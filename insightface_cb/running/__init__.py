"""Running a table's tasks: side by side on this machine, or as a Slurm job array."""
