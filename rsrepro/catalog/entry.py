"""Forward old imports, until they name built_in.py."""

from rsrepro.catalog.built_in import FIDELITY_MEANINGS, Entry  # noqa: F401
