"""From token ids to the text that a client sees. It serves every engine alike."""
