"""Reading the data in a pickle without running any of it.

Every class or function that the pickle names is replaced by a stand-in that only remembers what
it was given. Nothing is imported or called, so neither Ray nor the user's code is needed.
"""

import io
import pickle
import struct
from collections.abc import Mapping
from typing import Any

_NUMPY_SCALARS = {
    "f2": "e", "f4": "f", "f8": "d", "b1": "?",
    "i1": "b", "i2": "h", "i4": "i", "i8": "q",
    "u1": "B", "u2": "H", "u4": "I", "u8": "Q",
}  # fmt: skip


class Inert:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return Inert()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def _stand_in(name: str) -> type:
    return type(name, (Inert,), {})


def _numpy_scalar(dtype: Inert, data: bytes) -> object:
    code = _NUMPY_SCALARS.get(dtype.args[0])
    return struct.unpack(f"<{code}", data)[0] if code else Inert()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name == "scalar":
            return _numpy_scalar
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if name.startswith("_make_skeleton_"):  # How cloudpickle makes a class sent by value.
            return lambda *args: _stand_in(next(arg for arg in args if isinstance(arg, str)))
        return _stand_in(f"{module}.{name}")


class Pickled:
    """A pickled object, whose attributes can be read and set."""

    def __init__(self, data: bytes) -> None:
        unpickler = _Unpickler(io.BytesIO(data))
        self.value: Any = unpickler.load()
        self._data = data
        memo: Any = unpickler.memo
        self._memo = memo.copy()

    def with_attributes(self, attributes: Mapping[str, Any]) -> bytes:
        """The same pickle with some attributes set, each to None, one of its objects, or a list.

        The original stays whole, and a second BUILD at its end overrides the first.
        """
        places = {id(value): index for index, value in self._memo.items()}

        def refer(value: Any) -> bytes:
            if value is None:
                return pickle.NONE
            if isinstance(value, list):
                return pickle.MARK + b"".join(map(refer, value)) + pickle.LIST
            return pickle.LONG_BINGET + struct.pack("<I", places[id(value)])

        items = b"".join(
            pickle.SHORT_BINUNICODE + bytes([len(name)]) + name.encode() + refer(value)
            for name, value in attributes.items()
        )
        # One byte takes the place of STOP, so that the last frame keeps its length.
        return self._data[:-1] + pickle.MARK + items + pickle.DICT + pickle.BUILD + pickle.STOP
