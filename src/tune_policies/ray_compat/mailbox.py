"""Messages between the driver and a trial that is in the middle of a step.

A call to an actor waits for its step to end, so these go through Ray's key-value store.
"""

import json
from typing import Any

from tune_policies.ray_compat import checks

with checks.private_imports():
    from ray.experimental.internal_kv import (
        _internal_kv_del,
        _internal_kv_get,
        _internal_kv_list,
        _internal_kv_put,
    )

_NAMESPACE = "tune_policies"


class Mailbox:
    """For one start of one run."""

    def __init__(self, channel: str) -> None:
        self.channel = channel

    def put(self, name: str, value: object) -> None:
        _internal_kv_put(self._key(name), json.dumps(value).encode(), namespace=_NAMESPACE)

    def get(self, name: str) -> Any:
        return json.loads(_internal_kv_get(self._key(name), namespace=_NAMESPACE) or "null")

    def take_all(self, prefix: str) -> list[Any]:
        found = []
        for key in _internal_kv_list(self._key(prefix), namespace=_NAMESPACE):
            found.append(json.loads(_internal_kv_get(key, namespace=_NAMESPACE)))
            _internal_kv_del(key, namespace=_NAMESPACE)
        return found

    def clear(self) -> None:
        _internal_kv_del(self._key(""), del_by_prefix=True, namespace=_NAMESPACE)

    def _key(self, name: str) -> bytes:
        return f"{self.channel}/{name}".encode()
