"""One small image in each form that people save."""

import struct

import numpy as np
import tensorflow as tf
from PIL import Image, PngImagePlugin

DECODES_WEBP = hasattr(tf.raw_ops, "DecodeWebP")
XMP_TURNED = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><a tiff:Orientation="6"/></x:xmpmeta>'


def typed_exif(order, kind, code):
    """EXIF with orientation 6, as a TIFF type and its `struct` code."""
    entry = struct.pack(f"{order}HIHHHI{code}", 42, 8, 1, 0x0112, kind, 1, 6)
    return b"Exif\0\0" + {"<": b"II", ">": b"MM"}[order] + entry.ljust(24, b"\0")


def png_text(key, text, international=False, **options):
    info = PngImagePlugin.PngInfo()
    (info.add_itxt if international else info.add_text)(key, text, **options)
    return {"pnginfo": info}


def image_files(seed=0):
    """Maps a name to an image, its format, its options, and whether an export decodes it."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(6, 20, 2)
    rgba = Image.fromarray(rng.integers(256, size=(height, width, 4), dtype="uint8"))
    deep = Image.fromarray(rng.integers(4096, size=(height, width), dtype="uint16"))
    rgb, ink, exif = rgba.convert("RGB"), np.zeros((height, width, 4), "uint8"), Image.Exif()
    ink[2:5, :, 3], exif[0x0112] = 255, int(rng.integers(2, 9))
    profile = "Raw profile type exif", f"\nexif\n32\n{typed_exif('>', 3, 'H').hex()}\n"
    xmp = "XML:com.adobe.xmp", XMP_TURNED.decode()
    return {
        "jpeg": (rgb, "JPEG", {}, True),
        "progressive": (rgb, "JPEG", {"progressive": True, "exif": exif}, True),
        "grey jpeg": (rgb.convert("L"), "JPEG", {}, True),
        "xmp": (rgb, "JPEG", {"xmp": XMP_TURNED}, True),
        "xmp and exif": (rgb, "JPEG", {"xmp": XMP_TURNED, "exif": exif}, True),
        "xmp webp": (rgb, "WEBP", {"xmp": XMP_TURNED}, False),
        "quoted xmp": (rgb, "JPEG", {"comment": XMP_TURNED}, True),
        "xmp element": (rgb, "JPEG", {"xmp": b"<tiff:Orientation>8</tiff:Orientation>"}, True),
        "xmp apostrophes": (rgb, "JPEG", {"xmp": XMP_TURNED.replace(b'"', b"'")}, True),
        "xmp png": (rgb, "PNG", png_text(*xmp, True), True),
        "xmp packed": (rgb, "PNG", png_text(*xmp, True, zip=True), True),
        "xmp packed text": (rgb, "PNG", png_text(*xmp, zip=True), True),
        "exif long": (rgb, "JPEG", {"exif": typed_exif(">", 4, "I")}, True),
        "exif little long": (rgb, "JPEG", {"exif": typed_exif("<", 4, "I")}, True),
        "exif byte": (rgb, "JPEG", {"exif": typed_exif("<", 1, "B")}, True),
        "exif as text": (rgb, "PNG", png_text(*profile, zip=True), True),
        "exif as plain text": (rgb, "PNG", png_text(*profile), True),
        "exif also as text": (rgb, "PNG", {**png_text(*profile), "exif": exif}, True),
        "cmyk": (rgb.convert("CMYK"), "JPEG", {}, True),
        "ink": (Image.fromarray(ink), "PNG", {}, True),
        "alpha": (rgba, "PNG", {}, True),
        "grey alpha": (rgba.convert("LA"), "PNG", {}, True),
        "clear palette": (rgb.quantize(9), "PNG", {"transparency": 0}, True),
        "one bit png": (rgb.convert("1"), "PNG", {}, True),
        "12 bits": (deep, "PNG", {}, True),
        "turned": (rgb, "PNG", {"exif": exif}, True),
        "palette": (rgb.quantize(9), "BMP", {}, True),
        "bmp": (rgb, "BMP", {}, True),
        "gif": (rgb.quantize(9), "GIF", {}, True),
        "webp": (rgb, "WEBP", {"lossless": True}, DECODES_WEBP),
        "lossy webp": (rgb, "WEBP", {}, DECODES_WEBP),
        "one bit": (rgb.convert("1"), "BMP", {}, False),
        "clear gif": (rgb.quantize(9), "GIF", {"transparency": 0}, False),
        "clear webp": (rgba, "WEBP", {}, False),
        "tiff": (rgb, "TIFF", {}, False),
    }
