"""What the hooks note during a trace. It is kept beside the graph, which may never get our op."""

import dataclasses
import weakref
from typing import Any


@dataclasses.dataclass
class Notes:
    # Ids, since a tensor would keep its graph alive.
    watched: set[int] = dataclasses.field(default_factory=set)
    # The batch norms that do not run our op, and why.
    left_stock: dict[str, str] = dataclasses.field(default_factory=dict)
    is_logged: bool = False  # The log has had its say on this graph.


_NOTES: weakref.WeakKeyDictionary[Any, Notes] = weakref.WeakKeyDictionary()


def of(graph: Any) -> Notes:
    return _NOTES.setdefault(graph, Notes())
