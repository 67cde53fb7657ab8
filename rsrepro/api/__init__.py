"""Offer every command as a Python function. Each raises `UserError` where its command would print one.

A function imports what it needs when it is called, so that splitting and reporting never load torch.
`UserError`, `LaunchOptions`, `SlurmOptions` and `Observer` are also meant to be taken from here.
"""

# ruff: noqa: F401

from rsrepro.api._data import export_split, split
from rsrepro.api._report import report, results
from rsrepro.api._runs import clean, export_results, export_study, forget, merge, queued_jobs, runs, status, trust
from rsrepro.api._studies import audit, layers, models, new_study
from rsrepro.api._train import (
    DEMO_SEEDS,
    ablate,
    compare,
    doctor,
    estimate,
    plan,
    plan_comparison,
    plan_demo,
    plan_screen,
    screen,
    submit,
    train,
)
from rsrepro.api._trained import evaluate, export_onnx, export_pt, import_runs, predict
from rsrepro.errors import UserError
from rsrepro.launch.options import LaunchOptions, Observer, SlurmOptions
