"""These modules compute the MTTKRP, the matricised tensor times Khatri-Rao product, on which CP fits spend their time.

For a tensor X with factor matrices A_k, the MTTKRP of mode n is

    M[i, r] = Σ x · Π_{k ≠ n} A_k[i_k, r],   summed over the entries x = X[i_1, ..., i_N] with i_n = i.

`product` has the interface, and `sparse`, `dense` and `gpu` implement it. The sparse one follows a `plan`, which is
made from a `profile` of the nonzeros, and reads the lists of entries in `walks`.
"""
