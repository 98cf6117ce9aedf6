"""YOLOv4 in darknet's terms, written without reference to our network: a .cfg file, and random weights for it."""

import numpy as np

ANCHORS = "12,16, 19,36, 40,28, 36,75, 76,55, 72,146, 142,110, 192,243, 459,401"


def layers(classes):
    def conv(filters, size, stride=1, activation="leaky"):
        norm = {} if activation == "linear" else {"batch_normalize": 1}
        return "convolutional", {
            **norm,
            "filters": filters,
            "size": size,
            "stride": stride,
            "pad": 1,
            "activation": activation,
        }

    def mish(*arguments):
        return conv(*arguments, activation="mish")

    def route(*indexes):
        return "route", {"layers": ",".join(map(str, indexes))}

    def alternating(width, count):
        return [conv(width * (1 + n % 2), 1 + n % 2 * 2) for n in range(count)]

    def head(mask):
        options = {"mask": mask, "anchors": ANCHORS, "classes": classes, "num": 9}
        return [conv(3 * (5 + classes), 1, activation="linear"), ("yolo", options)]

    yield mish(32, 3)
    for width, blocks, back in ((64, 1, -7), (128, 2, -10), (256, 8, -28), (512, 8, -28), (1024, 4, -16)):
        half = max(64, width // 2)
        yield from (mish(width, 3, 2), mish(half, 1), route(-2), mish(half, 1))
        yield from [mish(width // 2, 1), mish(half, 3), ("shortcut", {"from": -3, "activation": "linear"})] * blocks
        yield from (mish(half, 1), route(-1, back), mish(width, 1))
    five, nine, thirteen = (("maxpool", {"stride": 1, "size": size}) for size in (5, 9, 13))
    yield from (*alternating(512, 3), five, route(-2), nine, route(-4), thirteen, route(-1, -3, -5, -6))
    yield from alternating(512, 3)
    for width, lateral, count in ((256, 85, 5), (128, 54, 6)):
        yield from (conv(width, 1), ("upsample", {"stride": 2}), route(lateral), conv(width, 1), route(-1, -3))
        yield from alternating(width, count)
    yield from head("0,1,2")
    for width, skip, mask in ((256, -16, "3,4,5"), (512, -37, "6,7,8")):
        yield from (route(-4), conv(width, 3, 2), route(-1, skip), *alternating(width, 6), *head(mask))


def write_yolov4(folder, classes, size):
    sections = [("net", {"width": size, "height": size, "channels": 3}), *layers(classes)]
    text = "".join(f"[{kind}]\n" + "".join(f"{k}={v}\n" for k, v in options.items()) for kind, options in sections)
    (folder / "yolov4.cfg").write_text(text)
    rng = np.random.default_rng(0)
    widths = []
    numbers = [np.array([0, 2, 5, 0, 0], "<i4").view("<f4")]
    for kind, options in sections[1:]:
        width = widths[-1] if widths else 3
        if kind == "route":
            width = sum(widths[int(index)] for index in options["layers"].split(","))
        elif kind == "convolutional":
            inputs = width * options["size"] ** 2
            width = options["filters"]
            numbers.append(rng.normal(0, 0.1, width))
            if "batch_normalize" in options:
                numbers += [rng.uniform(0.9, 1.3, width), rng.normal(0, 0.1, width), rng.uniform(0.8, 1.2, width)]
            numbers.append(rng.standard_normal(width * inputs, np.float32) / inputs**0.5)
        widths.append(width)
    (folder / "yolov4.weights").write_bytes(b"".join(part.astype("<f4").tobytes() for part in numbers))
    return folder / "yolov4.weights"
