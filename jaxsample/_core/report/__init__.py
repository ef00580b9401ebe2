"""What results say, and how they print."""
