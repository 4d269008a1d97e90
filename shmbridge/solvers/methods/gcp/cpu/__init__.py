"""These modules take GCP's steps on the CPU."""
