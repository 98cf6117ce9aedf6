"""Deep pixels, fourth bands and damaged videos, the same in `prepare` and in prediction."""

import re
import struct
import zlib

import cv2
import numpy as np
import pytest
from files import CAT_BOX, HEIGHT, WIDTH, encoded, picture, write, write_image, write_voc
from PIL import ExifTags, Image
from test_inference import lines

import yoloformer
from yoloformer.inference.pixels import pixels_of
from yoloformer.inference.video import read_video, writing_video
from yoloformer.support.images import decode_stored
from yoloformer.support.storage import Location

OBJECT = np.s_[CAT_BOX[1] : CAT_BOX[3], CAT_BOX[0] : CAT_BOX[2]]


def scene(ground, warm, dtype, bands=()):
    noise = np.random.default_rng(0).random((HEIGHT, WIDTH, *bands)) * (warm - ground) / 10
    values = ground + noise
    values[OBJECT] += warm - ground
    return values.astype(dtype)


def stored_and_predicted(data, tmp_path, prepared):
    write_voc(tmp_path / "s", "a", image=data, suffix=".tif")
    (row,) = prepared(tmp_path / "s").rows("train")
    pixels = pixels_of(data)
    assert np.abs(decode_stored(row.image).astype(int) - pixels).mean() < 8
    return pixels.astype(int)


@pytest.mark.parametrize(
    ("values", "suffix", "flaw"),
    [
        (scene(7900, 8100, np.uint16), ".tif", 65535),
        (scene(29300, 29500, np.uint16), ".png", 0),
        (scene(200, 4000, np.uint16, [3]), ".png", 65535),
        (scene(200, 4000, np.uint16, [3]), ".tif", 0),
        (scene(200, 4000, np.uint16, [4]), ".tif", 0),
        (scene(-300, -100, np.int16), ".tif", -32768),
        (scene(290.1, 290.5, np.float32), ".tif", np.nan),
        (scene(0.01, 0.02, np.float32), ".tif", -9999),
        (scene(1000, 3000, np.float32, [3]), ".tif", np.inf),
    ],
    ids=lambda value: f"{value.dtype}{value.shape[2:]}" if isinstance(value, np.ndarray) else str(value),
)
def test_a_sensors_narrow_range_keeps_its_contrast_beside_missing_pixels(tmp_path, prepared, values, suffix, flaw):
    values[:, -8:] = flaw
    data = cv2.imencode(suffix, values, [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == ".tif" else [])[1].tobytes()
    pixels = stored_and_predicted(data, tmp_path, prepared)
    assert pixels[OBJECT].mean() > 220 and pixels[:10, :-8].mean() < 30


def test_deep_colours_keep_their_order_and_a_hot_pixel_dims_nothing():
    values = np.full((HEIGHT, WIDTH, 3), 100, np.uint16)
    values[OBJECT][..., 0] = 900
    values[0, 0] = 60000
    from_file = pixels_of(cv2.imencode(".png", values[..., ::-1])[1].tobytes())
    assert from_file[30, 20].tolist() == [255, 0, 0] and np.array_equal(from_file, pixels_of(values))


def test_a_deep_colour_png_is_turned_by_its_exif_tag():
    values = scene(200, 4000, np.uint16, [3])
    plain = cv2.imencode(".png", values)[1].tobytes()
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    chunk = b"eXIf" + tags.tobytes().removeprefix(b"Exif\0\0")
    tagged = plain[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + plain[33:]
    assert np.array_equal(pixels_of(tagged), np.rot90(pixels_of(plain), -1))


@pytest.mark.parametrize("kind", ["TIFF", "PNG"])
def test_a_fourth_band_is_dropped_and_real_transparency_is_white(tmp_path, prepared, kind):
    image = picture(0)
    image.putalpha(picture(1).convert("L"))
    assert np.array_equal(stored_and_predicted(encoded(image, kind), tmp_path, prepared), picture(0))
    cut_out = Image.new("L", image.size)
    cut_out.paste(255, CAT_BOX)
    image.putalpha(cut_out)
    pixels = pixels_of(encoded(image, kind))
    assert (pixels[:10] == 255).all() and np.array_equal(pixels[OBJECT], np.asarray(picture(0))[OBJECT])


def test_avif_is_read_and_heic_is_counted(trained, tmp_path):
    write_image(tmp_path / "in/a.jpg")
    write(tmp_path / "in/b.avif", encoded(picture(1), "AVIF"))
    heic = write(tmp_path / "in/c.HEIC", b"\0\0\0\x18ftypheic" + bytes(99))
    predictions = yoloformer.predict(trained, tmp_path / "in", out=tmp_path / "out")
    assert predictions.images == 2 and "is HEIC, which cannot be read" in predictions.skipped[str(heic)]
    with pytest.raises(yoloformer.UserError, match="Convert it to JPEG"):
        pixels_of(heic)


@pytest.mark.parametrize("damaged", [[3], [3, 4, 9]])
def test_a_video_goes_on_past_damaged_frames_and_says_so(trained, tmp_path, cli, damaged):
    clip = tmp_path / "clip.mp4"
    with writing_video(Location.of(clip), 10, 160, 120) as add_frame:
        for number in range(12):
            add_frame(np.asarray(picture(number, 160, 120)))
    data = bytearray(clip.read_bytes())
    starts = [match.start() for match in re.finditer(b"\0\0\1\xb6", data)]
    for number in damaged:
        data[starts[number] : starts[number + 1]] = bytes(starts[number + 1] - starts[number])
    clip.write_bytes(data)
    intact = [number for number in range(12) if number not in damaged]
    assert f"only {len(intact)} of its 12 frames" in cli("predict", trained, clip, "--out", tmp_path / "out").out
    assert [line["frame"] for line in lines(tmp_path / "out")] == intact
    assert len(list(read_video(Location.of(tmp_path / "out/clip.mp4")))) == 12
    with pytest.warns(UserWarning, match="damaged"):
        assert [one.frame for one in yoloformer.Detector.load(trained).stream(clip)] == intact
