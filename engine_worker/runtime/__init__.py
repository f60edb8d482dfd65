"""The worker's threads, and the loop that steps the engine."""
