"""shellcamp's tasks as environments for TRL's GRPOTrainer. Read `tasks.py` first."""
