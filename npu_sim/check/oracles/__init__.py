"""Runtimes that we did not write. They only ever check: no result of ours is computed by one."""
