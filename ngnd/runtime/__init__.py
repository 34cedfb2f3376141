"""What runs inside a Python, api or handler job. Standard library only."""
