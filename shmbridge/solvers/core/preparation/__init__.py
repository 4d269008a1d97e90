"""What is done to the data before a fit, and undone in its model: centring and scaling."""
