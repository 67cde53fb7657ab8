"""Forward old imports, until they name spec.py."""

from rsrepro.catalog.spec import ModelSpec as Model  # noqa: F401
