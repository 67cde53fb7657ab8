"""Forward to `records`, until its importers have moved."""

from rsrepro.records import arrays_checksum, arrays_sha256, read_checksummed, write_checksummed

__all__ = ["arrays_checksum", "arrays_sha256", "read_checksummed", "write_checksummed"]
