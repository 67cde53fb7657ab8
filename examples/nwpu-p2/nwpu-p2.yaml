title: Does a P2 head help YOLO11n on NWPU VHR-10?
datasets: {nwpu: NWPU VHR-10}
baseline: yolo11n
modules: {p2: P2 head}
recipe: {imgsz: 320, epochs: 25, batch: 8, nbs: 8, optimizer: AdamW, lr0: 0.002, momentum: 0.9,
  warmup_epochs: 1, warmup_bias_lr: 0, min_warmup_steps: 0, small_box_floor: true,
  flipud: 0.5, close_mosaic: 5, val_period: 5}
notes: ['This is an example with a short recipe of its own, and no reproduction of
    any paper.']
