"""Tells objects that they now live in a forked child."""

import os
import weakref
from typing import Protocol


class _Inherited(Protocol):
    def forked(self) -> None:
        """Runs in the child, where the parent's other threads are gone but may hold locks."""


_watching: weakref.WeakSet[_Inherited] = weakref.WeakSet()


def watch_forks(inherited: _Inherited) -> None:
    _watching.add(inherited)


def _tell_all() -> None:
    for inherited in list(_watching):
        inherited.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tell_all)
