"""The parts of benchmarks/commands.py. Read `cases.py` first."""
