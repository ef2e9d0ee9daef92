"""`export`: rollouts and weights in the forms that other tools read."""
