"""The front process: it assembles the app, and does as its supervisor says."""
