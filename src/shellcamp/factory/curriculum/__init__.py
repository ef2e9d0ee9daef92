"""The built-in curriculum: seeded families of small tasks, in three tiers."""
