"""The addresses that an array tracer shares with its views."""

import numpy as np

from fastgd.runtime.memory import Array

_MAX_EAGER_SIZE = 2**16  # The addresses of a larger array are computed only when needed.


class Storage:
    """The elements that an array shares with its views.

    Until it `is_written`, element k has the address `start + stride * k`. Until it `is_filled`,
    `addresses` is uninitialised: it takes no physical memory, and only its views' strides are used.
    """

    __slots__ = ("addresses", "is_filled", "is_written", "start", "stride", "version")

    def __init__(self, start: int, stride: int, size: int) -> None:
        self.start, self.stride, self.version, self.is_written = start, stride, 0, False
        self.is_filled = size <= _MAX_EAGER_SIZE
        if not self.is_filled:
            self.addresses = np.empty(size, np.int64)
        else:
            self.addresses = np.arange(start, start + size) if stride else np.full(size, start)

    def fill_addresses(self) -> None:
        size = self.addresses.size
        self.addresses[:] = np.arange(self.start, self.start + size) if self.stride else self.start
        self.is_filled = True

    def replace_elements(self, start: int) -> None:
        """Overwrite every element with the consecutive addresses from `start` on."""
        self.start, self.stride, self.is_written, self.is_filled = start, 1, False, False
        if self.addresses.size <= _MAX_EAGER_SIZE:
            self.fill_addresses()

    def get_first_address(self, view: Array) -> int:
        if self.is_filled:
            return view.item(0)
        return self.start + self.stride * (view.ctypes.data - self.addresses.ctypes.data) // 8
