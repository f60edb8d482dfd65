"""The routes of TRL 0.21's `vllm-serve`, which --enable-rl adds."""
