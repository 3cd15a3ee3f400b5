"""The joins of the enrich stage, in the order in which they run."""

from hoplens_streams.enrich.join import Join

JOINS: tuple[type[Join], ...] = ()
