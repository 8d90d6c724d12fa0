"""Telling a `Table` from other datasets. Importing this does not load pyarrow."""

import copy
from typing import TYPE_CHECKING, Any, Self

from torch.utils.data import Dataset, Subset

if TYPE_CHECKING:
    from .store import Store


class StoredDataset(Dataset[Any]):
    """A dataset whose rows lie in a `Store`."""

    _store: "Store"

    def _plain_store(self) -> "Store | None":
        """The store, unless a subclass makes rows in its own way."""
        raise NotImplementedError

    def _with(self, store: "Store") -> Self:
        table = copy.copy(self)
        table._store = store
        return table


def store_of(source: Any) -> "Store | None":
    """The rows of a table, or of torch's `Subset` of one at any depth; None for all else.

    `random_split` gives such subsets. A subclass of `Subset` may make its rows in its own way.
    """
    if type(source) is Subset:
        store = store_of(source.dataset)
        return None if store is None else store.take(source.indices)
    return source._plain_store() if isinstance(source, StoredDataset) else None


def table_like(source: Any, store: "Store") -> Any:
    """A table of `store`, of the class of `source`, which `store_of` accepts."""
    return table_like(source.dataset, store) if type(source) is Subset else source._with(store)
