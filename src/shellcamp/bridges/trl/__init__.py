"""Our tasks as environments for TRL's GRPOTrainer."""
