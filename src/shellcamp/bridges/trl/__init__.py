"""shellcamp's tasks as environments for the GRPOTrainer of TRL, a training library. Read `tasks.py` first."""
