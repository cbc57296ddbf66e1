"""The training loop, with its batches, schedules, checkpoints and accelerators. Nothing here imports Ray."""
