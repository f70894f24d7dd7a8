"""Reading label files into `Photos`.

`read.py` asks `detection.py` for the format at a path, and calls its reader: `coco.py`, `voc.py`,
`yolo.py`, `kitti.py`, `tables.py`, `labelme.py`, `cvat.py` or `mot.py`. Each reader returns the
records of `annotations.py`. `assembly.py` then finds the images, checks the boxes and masks, and
builds the photos. `layouts.py` knows the usual folders, and `splits.py` chooses among their splits.
"""
