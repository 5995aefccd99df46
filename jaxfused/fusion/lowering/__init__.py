"""Third phase: chooses between a plan and plain XLA, and emits the plan's launches."""
