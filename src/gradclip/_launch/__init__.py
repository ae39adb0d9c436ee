"""Starts a script for `gradclip check` and `gradclip run`, without importing a framework.

The script gets a real `python` process, so its arguments, signals, tracebacks and exit status need
no imitation. `startup/sitecustomize.py` gets gradclip into that process, and into its children.
"""
