"""Our additions to the paper, which the recipes `"auto"` and `"quick"` switch on."""
