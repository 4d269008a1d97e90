"""Other processes: launching them, signalling them, and seeing them off."""
