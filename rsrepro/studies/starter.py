"""Forward old imports, until they name write.py."""

from rsrepro.studies.write import new_study  # noqa: F401
