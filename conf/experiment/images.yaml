# @package _global_
# A preset for a folder of task/class/image files, with a pretrained network. Set data.path.
defaults:
  - override /data: folder
  - override /extractor: huggingface

extractor:
  name: facebook/dinov2-small
