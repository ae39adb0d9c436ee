"""What `gradclip check` and `gradclip run` do inside a script that they cannot edit.

replacing   swaps functions, and finds optimizers and their models
watch       `check`: turns the script's calls into events
history     what those events did to each gradient
verdict     what that adds up to, in words
patch       `run`: a guard and a log for each optimizer
"""
