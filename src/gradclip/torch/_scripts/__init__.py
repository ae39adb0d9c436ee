"""What `gradclip check` and `gradclip run` do inside a script that they cannot edit.

    watch      `check`: the script's calls, as events     patch      `run`, and the public function
    history    what they did to each gradient             guarding   attaches each optimizer
    verdict    what that adds up to, in words             own_clips  replaces the script's clips

Both use `replacing` to swap functions, `finding` for the script's model, wrappers and lines, and
`sizes` to measure.
"""
