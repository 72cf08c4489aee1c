"""The real core, writer and holder under a seeded clock, scheduler and store.

`python -m simulator FIRST LAST`, in `tests/`, runs a range of seeds. `python -m simulator SEED`
prints one seed's trace.
"""
