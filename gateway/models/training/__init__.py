"""What a front does for a trainer."""
