"""These modules set new data against a model. That is the model's fit again, with all modes but one fixed."""
