"""What every layer stands on: arrays, devices and memory, compiling, progress and checkpoints."""
