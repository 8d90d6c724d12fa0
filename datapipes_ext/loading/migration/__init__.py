"""States of formats 1 and 2. Nothing else knows that there were any.

Such a state counts the batches that were read, in orders and shares that have changed since.
`upgrade` checks it against the pipe, and keeps its counts under "frozen". For as long as that epoch
lasts, `rebuilt` gives the loader a pipe of just the rows that are left, in their old order.

The old engine either *sought* its place by arithmetic, on any ranks, or *replayed* the epoch on the
same ranks and workers. `seeking` and `replaying` stand for those two ways.
"""

from .states import is_indexed, rebuilt, upgrade

__all__ = ["is_indexed", "rebuilt", "upgrade"]
