"""Fit a CP model to a tensor that arrives one step at a time. Each step is seen once.

In place of the steps that have gone, a stream keeps a *summary*: a CP model of them with spare components. A new step
is first *projected*, which finds its row with the factors fixed, and scored. Then a *refit* fits one model to the
summary and the step, and that model becomes the summary. Small steps wait, and are refitted several at a time.
The model that the user gets is the summary, *narrowed* to the rank that was asked for.

Inside this package the steps are always mode 0. docs/streams.md describes the method for users.
"""
