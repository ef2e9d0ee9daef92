"""Trial after trial towards a goal, with a memory of what was tried."""
