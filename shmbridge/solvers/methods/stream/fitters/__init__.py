"""Project, refit and narrow a stream's model, with one fitter for each kind of loss."""
