"""Forward old imports, until they name isolation.py."""

from rsrepro.models.isolation import PatchGuard  # noqa: F401
