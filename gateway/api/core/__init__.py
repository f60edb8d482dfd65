"""What every dialect builds on."""
