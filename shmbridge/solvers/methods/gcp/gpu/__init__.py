"""These modules take GCP's steps on a GPU."""
