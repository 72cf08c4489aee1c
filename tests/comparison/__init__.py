"""The same script and the same fault on real Ray, in Tune alone and with the two lines.

`scenario.py` draws them from a seed, `script.py` is the script, `runs.py` starts it and signals it,
and `judge.py` says where the second run was worse.
"""
