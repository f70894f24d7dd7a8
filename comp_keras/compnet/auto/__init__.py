"""Our additions to the paper, which the recipes `"auto"` and `"quick"` switch on.

A file that adds a layer also holds the code that fits it.
"""
