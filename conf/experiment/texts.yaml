# @package _global_
# A preset for a table with a column of text, with a pretrained network. Set data.path, data.task,
# data.input and data.target.
defaults:
  - override /data: table
  - override /extractor: huggingface

extractor:
  name: sentence-transformers/all-MiniLM-L6-v2
