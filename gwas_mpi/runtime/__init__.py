"""A run's ranks and device, its output folder, its record and its checkpoints."""
