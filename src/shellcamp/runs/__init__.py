"""`shellcamp run`: a recipe's stages, the plan of a dry run, and SLURM."""
