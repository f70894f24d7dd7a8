"""Reading label files into `Photos`.

`read.py` detects the format and calls its reader: `coco.py`, `voc_kitti.py`, `yolo.py` or
`tables.py`. Each reader returns the records of `annotations.py`. `assembly.py` then finds the
images, checks the boxes and masks, and builds the photos.
"""
