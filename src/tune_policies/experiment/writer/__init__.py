"""Records, copies and deletes checkpoints, on background threads of the driver.

`writer.py` ties the parts together.
"""
