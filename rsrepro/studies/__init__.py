"""Read a study file, and plan the runs that its tables need."""
