"""The worker process: prepares prompts, drives one engine and turns its tokens into text."""
