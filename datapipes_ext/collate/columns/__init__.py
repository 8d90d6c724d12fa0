"""One column: its plan, a reader for each form of it, and the step that runs the two.

The readers `numbers`, `arrays`, `mixed` and `packed` each have ``pack(data, plan)`` and
``pad(data, plan)``. They decide nothing, and raise `Misfit` at data that the plan did not expect.
"""
