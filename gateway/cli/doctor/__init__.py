"""`headrace doctor`: checks Headrace's promises on the user's own model and hardware."""
