"""Arrays that stay registered with the NICs."""

from __future__ import annotations

from . import _native


class Registration:
    """Keeps arrays alive and registered until `close`, the end of a `with` block, or its own end.

    `Node.register` makes one.
    """

    def __init__(self, native: _native.Registration) -> None:
        self._native = native

    def close(self) -> None:
        """Lets go of the arrays. Operations that are using them go on as with any other array."""
        self._native.close()

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
