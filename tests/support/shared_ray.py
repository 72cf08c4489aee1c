"""The one Ray that the tests share."""

from support.waiting import until


def start():
    import ray

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, object_store_memory=10**8)


def settle():
    """Wait until every CPU is free, and start afresh if one never is.

    Older Rays lose the CPU of a placement group that is removed while it is being made.
    """
    import ray

    try:
        until(lambda: ray.available_resources().get("CPU") == 2, timeout=20)
    except AssertionError:
        ray.shutdown()
        start()
