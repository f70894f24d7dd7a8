"""The commands of `comp-keras`, one module each, and three modules that they share.

`comp_keras_main.py` parses the arguments, imports the module that has the command's name, and calls
its `run`. `loading.py` opens models and data, `outputs.py` prints and writes results, and
`workspace.py` lets `train` and `teach` resume.
"""
