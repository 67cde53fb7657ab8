"""Run a fork with nothing of rsrepro's: `python by_itself.py JOBS RESULTS`, in the fork's folder."""

import sys


def stay_offline(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("offline")


def settle_norms(model, images):
    """Give the norms these images' statistics, so that the outputs in evaluation depend on the layers."""
    for norm in model.eval().modules():
        if hasattr(norm, "running_mean"):
            norm.train().momentum = 1.0
    model(images)


def run(file, class_name, batch, gains):
    torch.manual_seed(0)
    model = getattr(tasks, class_name)(file, nc=3, verbose=False)
    model.nc, model.args = 3, get_cfg(overrides=gains)
    found = {"weights": copy.deepcopy(model.state_dict())}
    model.criterion = model.init_criterion()
    if hasattr(model.criterion, "update"):  # The second epoch begins.
        model.criterion.update()
    torch.manual_seed(1)
    total, found["terms"] = model.train()(batch)
    total.sum().backward()
    found["gradients"] = [parameter.grad for parameter in model.parameters()]
    with torch.no_grad():
        settle_norms(model, batch["img"])
        found["outputs"] = model.eval()(batch["img"])
        found["validation terms"] = model.loss(batch, found["outputs"])[1]
    found["fused size"] = sum(parameter.numel() for parameter in model.fuse(verbose=False).parameters())
    return found


if __name__ == "__main__":
    sys.addaudithook(stay_offline)
    sys.path.insert(0, "")
    import copy

    import torch
    from torch.serialization import load, save
    from ultralytics.cfg import get_cfg
    from ultralytics.nn import tasks

    save({name: run(*job) for name, job in load(sys.argv[1]).items()}, sys.argv[2])
