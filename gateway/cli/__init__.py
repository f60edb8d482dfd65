"""The `headrace` command: its flags, its config file and the settings that they make."""
