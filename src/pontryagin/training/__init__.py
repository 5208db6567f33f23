"""`fit`: the loop, its schedules and its checkpoints."""
