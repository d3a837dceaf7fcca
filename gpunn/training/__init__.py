"""The one training loop, and all that it decides: row order, schedules, stopping and progress."""
