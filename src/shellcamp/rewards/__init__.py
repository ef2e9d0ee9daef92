"""What training pays beyond pass or fail: rubrics and the behaviour judge."""
