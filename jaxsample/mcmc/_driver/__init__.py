"""A run: its set-up, its compiled loops, where its draws go, and its checkpoints."""
