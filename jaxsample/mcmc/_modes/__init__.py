"""The search for modes that tempering would pass by."""
