"""The experts' modules and their arithmetic."""
