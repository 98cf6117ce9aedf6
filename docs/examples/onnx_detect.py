"""Runs an export made with --nms, with only onnxruntime and NumPy. Pillow opens the file at the bottom.

Usage: python onnx_detect.py model.onnx photo.jpg
"""

import json
import sys

import numpy as np
import onnxruntime


def resize(pixels, size, axis):
    """Bilinear, with pixel centres at halves."""
    length = pixels.shape[axis]
    at = ((np.arange(size) + 0.5) * length / size - 0.5).clip(0, length - 1)
    low = at.astype(int)
    share = np.expand_dims(at % 1, [other for other in range(3) if other != axis])
    return pixels.take(low, axis) * (1 - share) + pixels.take(np.minimum(low + 1, length - 1), axis) * share


def detect(session, pixels):
    """`pixels` is a (height, width, 3) RGB array. Yields each label, score and box, in its pixels."""
    blueprint = json.loads(session.get_modelmeta().custom_metadata_map["yoloformer"])["blueprint"]
    size = blueprint["image_size"]
    extent = np.array(pixels.shape[1::-1])
    width, height = fitted = (extent * size / extent.max()).round().astype(int).clip(1)
    left, top = corner = (size - fitted) // 2
    canvas = np.full((1, size, size, 3), 114, np.uint8)
    canvas[0, top : top + height, left : left + width] = resize(resize(pixels, height, 0), width, 1).round()
    (detections,) = session.run(["detections"], {"images": canvas})
    for _, *box, score, label in sorted(detections.tolist(), key=lambda row: -row[5]):
        corners = ((np.reshape(box, (2, 2)) - corner) * extent / fitted).clip(0, extent)
        yield {"label": blueprint["classes"][int(label)], "score": score, "box": corners.ravel().tolist()}


if __name__ == "__main__":
    from PIL import Image, ImageOps

    onnxruntime.set_default_logger_severity(3)  # it remarks on the optional input `confidence`
    image = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
    for detection in detect(onnxruntime.InferenceSession(sys.argv[1]), np.asarray(image)):
        print(json.dumps(detection))
