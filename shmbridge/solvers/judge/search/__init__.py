"""These modules search for the best model, over ranks and starts.

A `Search` prepares the tensor, lets a `RankSweep` choose the rank if there are several, and has a `StartPool` run one
`Fit` for each start. All of them are generators that yield a `Pause` wherever the caller may save the model or stop.
"""
