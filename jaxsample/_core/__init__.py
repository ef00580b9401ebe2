"""What every family of samplers stands on."""
