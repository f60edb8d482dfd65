"""The routes for trainers, which --enable-rl adds: vLLM's own, and those of TRL 0.21's server."""
