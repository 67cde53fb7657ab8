"""Forward old imports, until they name write.py."""

from rsrepro.studies.write import write_comparison  # noqa: F401
