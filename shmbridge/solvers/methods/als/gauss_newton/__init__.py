"""These modules take damped Gauss-Newton steps on all factors at once (Singh, Ma, Wang and Solomonik 2021)."""
