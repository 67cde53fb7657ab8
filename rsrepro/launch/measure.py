from rsrepro.training.measure import measure

__all__ = ["measure"]
