"""The commands of `comp-keras`, one module each, and the modules that they share.

`comp_keras_main.py` parses the arguments, imports the module that has the command's name, and calls
its `run`. `loading.py` opens models and data, `decoding.py` reads images and skips damaged ones,
`outputs.py` prints and writes results, and `workspace.py` lets `train` and `teach` resume.
`coco_output.py` has the file of `predict --coco`.
"""
