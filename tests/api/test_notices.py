"""Where notices are printed."""

import io
import sys
from types import ModuleType

from fastgd import notices


def test_notebook_is_interactive_without_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    assert notices.is_interactive()
