"""One module for each library, with a function `role(task, meter)` for each role that it can play.

They run in a process of their own, the peers' in an environment without Leveret.
"""
