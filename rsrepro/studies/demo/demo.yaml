# The study of `rsrepro demo`. It is an ordinary study file, and can be the start of your own.
title: Demo
datasets: {demo: generated images}
baseline: tiny.yaml
modules:
  se: SE attention
  p2: P2 head
design: one-at-a-time
worthwhile: 1  # Five runs of a few seconds cannot resolve the usual half point.

# A run has a few hundred steps, so each must count: an update for every batch, a short warm-up, little augmentation.
recipe:
  epochs: 14
  val_period: 4
  imgsz: 64
  batch: 16
  nbs: 16
  amp: false
  optimizer: AdamW
  lr0: 0.01
  momentum: 0.9
  warmup_epochs: 1
  min_warmup_steps: 0
  warmup_bias_lr: 0
  mosaic: 0
  hsv_h: 0
  hsv_s: 0
  hsv_v: 0
  scale: 0
  translate: 0
  flipud: 0.5
