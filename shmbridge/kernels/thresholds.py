"""These thresholds are shared by kernels and solvers. Unlike the kernels, this module loads no Numba.

The guards are added to a number that may be zero, before it divides or goes into a logarithm. They differ in how
much room they leave below overflow, which is near 1e308.
"""

# For a quotient whose numerator vanishes with its divisor, and for x log(x). It only turns 0 / 0 into 0.
ZERO_GUARD = 1e-300

# The root of ZERO_GUARD, for a divisor that is a norm, or that may itself be squared.
NORM_GUARD = 1e-150

# For masses and non-negative factor entries. Its inverse can still be multiplied by a count of up to 1e18.
MASS_GUARD = 1e-290

# For a model's value m under a datum x. The ratio x / m can still be squared, summed and multiplied by factor rows.
MODEL_GUARD = 1e-100

# A sum of squares or a variance under this counts as 0, since products with its inverse would overflow.
LEAST_SQUARE = 1e-280

# Two values are near if they differ by this share. Their difference quotient still has ten digits.
NEAR = 1e-6

# A multiplicative update cannot move an entry away from zero. So every entry keeps at least FLOOR of its row's mass,
# which is too little to show in the loss. An entry that should grow gets LIFT, from which it needs far fewer updates.
FLOOR = 1e-12
LIFT = 1e-6
