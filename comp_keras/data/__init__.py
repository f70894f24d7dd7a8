"""Photos with boxes, image folders, COCO files, composed scenes and occluders."""

from comp_keras.data.coco import CocoCrops, CocoInstances
from comp_keras.data.drawings import toy_photos, toy_scenes
from comp_keras.data.folders import ImageArrays, ImageFolder
from comp_keras.data.formats.read import read_boxes
from comp_keras.data.images import read_image, read_images
from comp_keras.data.occluders import Occluders, with_cut_out, with_cut_paste
from comp_keras.data.photos import Photo, Photos
from comp_keras.data.scenes import Cutouts, Scenes, compose_scenes, mnist_scenes

__all__ = [
    "CocoCrops",
    "CocoInstances",
    "Cutouts",
    "ImageArrays",
    "ImageFolder",
    "Occluders",
    "Photo",
    "Photos",
    "Scenes",
    "compose_scenes",
    "mnist_scenes",
    "read_boxes",
    "read_image",
    "read_images",
    "toy_photos",
    "toy_scenes",
    "with_cut_out",
    "with_cut_paste",
]
