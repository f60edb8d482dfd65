"""What all engines share for models that make one vector of a prompt."""
