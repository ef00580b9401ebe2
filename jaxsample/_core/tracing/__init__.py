"""Users' functions as traced programs."""
