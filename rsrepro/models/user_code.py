"""Forward old imports, until they name isolation.py."""

from rsrepro.models.isolation import checked  # noqa: F401
