"""The routes of models that make one vector of a prompt."""
