"""What warm-up learns."""
