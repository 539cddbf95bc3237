accelerator: cpu
devices: 1
enable_progress_bar: true
