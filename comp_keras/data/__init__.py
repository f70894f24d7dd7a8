"""Photos with boxes, image folders, COCO files, composed scenes and occluders."""

from comp_keras.core.photos import Photo, Photos
from comp_keras.data.augmentation import with_cut_out, with_cut_paste
from comp_keras.data.boxes.read import read_boxes
from comp_keras.data.coco import CocoInstances
from comp_keras.data.crops import CocoCrops
from comp_keras.data.folders import ImageArrays, ImageFolder
from comp_keras.data.presets import mnist_scenes
from comp_keras.data.scenes import Cutouts, Scenes, compose_scenes
from comp_keras.data.shapes import toy_scenes
from comp_keras.data.toy_photos import toy_photos
from comp_keras.pixels.files import read_image, read_images
from comp_keras.pixels.occluders import Occluders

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
