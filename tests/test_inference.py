"""Using a trained model: from Python, on video, on Ray, and behind MLflow's server."""

import base64
import json
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import requests
import torch
from files import encoded, write
from PIL import Image
from pyarrow import parquet
from servers import answers, free_ports, running, wait_for
from test_model import network
from test_training import run_at

from yoloformer import Detector, UserError
from yoloformer.evaluation.scoring import detect_rows
from yoloformer.evaluation.voc import match, score_matches
from yoloformer.inference.attention_maps import attention_blocks
from yoloformer.inference.backends import GPU_BATCH, ReplayingBackend, TorchBackend
from yoloformer.inference.folding import fold_norms
from yoloformer.inference.video import read_video, writing_video
from yoloformer.model.weights import load_network
from yoloformer.support.images import decode_stored
from yoloformer.support.storage import Location
from yoloformer.training.run import Result


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained)


@pytest.fixture
def photos(shapes, tmp_path):
    return [write(tmp_path / "in" / f"{row.name}.jpg", row.image) for row in shapes.rows("test")]


def lines(out):
    return [json.loads(line) for line in (out / "detections.jsonl").read_text().splitlines()]


def assert_same_detections(one, other, pixels=0.02, score=1e-4):
    """In any order, since rounding swaps scores that are all but equal."""
    assert sorted(d["label"] for d in one) == sorted(d["label"] for d in other)
    for ours in one:
        same = [theirs for theirs in other if theirs["label"] == ours["label"]]
        nearest = min(same, key=lambda theirs: np.abs(np.subtract(theirs["box"], ours["box"])).max())
        assert nearest["box"] == pytest.approx(ours["box"], abs=pixels)
        assert nearest["score"] == pytest.approx(ours["score"], abs=score)


def test_the_api_imports_neither_ray_nor_mlflow(trained, photos):
    code = "from yoloformer import Detector; import sys; "
    code += "print(len(Detector.load(sys.argv[1])(sys.argv[2], 0.05)), *sys.modules)"
    count, *modules = subprocess.check_output([sys.executable, "-c", code, trained, photos[0]], text=True).split()
    assert int(count) > 0 and not {"ray", "mlflow"} & set(modules)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_finds_what_the_cpu_finds_alone_and_in_a_batch(trained, photos):
    gpu, cpu = (Detector.load(trained, device) for device in ("cuda", "cpu"))
    for found, expected in zip([*map(gpu, photos), *gpu(photos)], cpu(photos, 0.01) * 2, strict=True):
        assert all(np.abs(expected.boxes - box).max(1).min() < 1 for box in found.boxes)
        assert len(found) >= (expected.scores > 0.27).sum()
    assert len(gpu.attention_maps(photos[0])) == len(cpu.attention_maps(photos[0]))


class StandInForCuda:
    """Records and replays as CUDA does, on a CPU, and notes the device of each stream that it records on."""

    def __init__(self, monkeypatch, network):
        self.streams = []
        self.stale = False
        monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: device)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: self)
        monkeypatch.setattr(torch.cuda, "graph", partial(self.record, network))

    @contextmanager
    def record(self, network, graph, stream=None, **_):
        def recorded(images):
            self.call = (predict, images, predict(images))
            return self.call[2]

        self.streams.append(stream)
        predict = network.predict
        with patch.object(network, "predict", recorded):
            yield

    def replay(self):
        predict, images, outputs = self.call
        if not self.stale:
            torch._foreach_copy_(list(outputs), list(predict(images)))


@pytest.mark.parametrize("stale", [False, True])
def test_a_graph_is_recorded_on_its_own_devices_stream_and_used_only_if_it_is_right(
    detector, photos, monkeypatch, recwarn, stale
):
    cuda = StandInForCuda(monkeypatch, detector.backend.network)
    backend = ReplayingBackend(detector.backend.network)
    cuda.stale = stale
    for photo in photos[:2]:
        assert Detector(backend)(photo, 0.05).as_json() == detector(photo, 0.05).as_json()
    assert cuda.streams == [backend.device]
    assert any("CUDA graphs are off" in str(warning.message) for warning in recwarn) == stale


def test_scoring_as_on_a_gpu_prefetches_in_order_and_in_mixed_precision(trained, shapes, detector):
    rows = list(shapes.rows("train"))
    mixed = TorchBackend(load_network(Location.of(trained)), torch.bfloat16)
    mixed.batch_size = GPU_BATCH
    read = []
    dtypes = set()
    mixed.network.backbone.stem.conv.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    ahead = detect_rows(Detector(mixed), (read.append(row) or row for row in rows * 3), shapes.manifest)
    pairs = [next(ahead)]
    assert len(read) == 2 * GPU_BATCH and dtypes == {torch.bfloat16}
    pairs = [*pairs, *ahead]
    exact = list(detect_rows(detector, rows * 3, shapes.manifest))
    assert [truth.boxes.tolist() for truth, _ in pairs] == [truth.boxes.tolist() for truth, _ in exact]
    scores = [score_matches([match(*pair) for pair in one], shapes.manifest.classes).voc for one in (pairs, exact)]
    assert scores[0] == pytest.approx(scores[1], abs=0.03) and scores[1] > 0.2


def test_every_form_of_an_image_gives_the_same_detections(detector, photos):
    image = Image.open(photos[0])
    pixels = np.asarray(image)
    turned = image.transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[0x0112] = 6
    turned.info["exif"] = exif.tobytes()
    forms = [str(photos[0]), photos[0].read_bytes(), image, image.convert("RGBA"), pixels, turned]
    forms += [np.asarray(image.convert("RGBA")), pixels[..., ::-1].copy()[..., ::-1], encoded(turned, "PNG", exif=exif)]
    expected = detector(photos[0], 0.05).as_json()["detections"]
    assert expected
    for found in (*detector(forms, 0.05), *detector(np.stack([pixels] * 2), 0.05)):
        assert_same_detections(found.as_json()["detections"], expected)
    assert detector([]) == [] and detector(pixels[..., 0]).width == image.width


@pytest.mark.parametrize(
    ("image", "words"),
    [("nowhere.jpg", "not a file"), (b"text", "truncated"), (np.zeros((9, 9, 3)), "uint8"), ([None], "NoneType")],
)
def test_what_is_not_an_image_is_named(detector, image, words):
    with pytest.raises(UserError, match=words):
        detector(image)


def test_detections_take_an_index_a_slice_or_a_mask(detector, photos):
    detections = detector(photos[0], 0.01)
    each = list(detections)
    assert len(each) > 3 and (detections[0], detections[-1], detections[np.int64(2)]) == (each[0], each[-1], each[2])
    assert list(detections[1:3]) == each[1:3] and list(detections[[2, 0]]) == [each[2], each[0]]
    strong = detections.scores > each[2].score
    assert list(detections[strong]) == list(detections[strong.tolist()]) == each[:2] and not detections[[]]
    assert detections[:1].draw().size == (detections.width, detections.height)
    with pytest.raises(IndexError):
        detections[len(each)]


def test_stream_gives_a_videos_frames_and_a_single_image_whole(detector, photos, tmp_path):
    clip = tmp_path / "clip.MP4"
    with writing_video(Location.of(clip), 5, 128, 96) as add_frame:
        for photo in photos:
            add_frame(np.asarray(Image.open(photo).resize((128, 96))))
    frames = list(detector.stream(str(clip), 0.05))
    assert [(one.frame, one.as_json()["image"]) for one in frames] == [(number, str(clip)) for number in range(5)]
    for ours, (pixels, *_) in zip(frames, read_video(Location.of(clip)), strict=True):
        assert_same_detections(ours.as_json()["detections"], detector(pixels, 0.05).as_json()["detections"])
    assert len(frames[0]) and frames[0].draw().size == (128, 96)
    assert [one.frame for one in detector.stream([photos[0], clip])] == [None, *range(5)]
    for image in (str(photos[0]), photos[0].read_bytes(), np.zeros((60, 80, 3), np.uint8)):
        assert len(list(detector.stream(image))) == 1
    with pytest.raises(UserError, match=r"is a video.*detector\.stream"):
        detector(clip)
    with pytest.raises(UserError, match="is not a video"):
        next(detector.stream(write(tmp_path / "broken.mp4", "text")))


def test_results_are_drawn_and_saved(detector, photos, tmp_path):
    found = detector(photos[0], 0.05)
    found.save(tmp_path / "a.png")
    found.save(tmp_path / "a.json")
    assert np.array_equal(Image.open(tmp_path / "a.png"), found.draw())
    assert not np.array_equal(found.draw(), Image.open(photos[0]))
    assert json.loads((tmp_path / "a.json").read_text())["detections"][0]["label"] == next(iter(found)).label


@pytest.mark.parametrize("attention", ["none", "sh", "mb", "mhmb"])
def test_folding_the_norms_changes_nothing(attention):
    torch.manual_seed(0)
    model = network(attention=attention).double().eval()
    images = torch.randint(0, 256, (2, 64, 96, 3), dtype=torch.uint8)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor += (
                0.1 * (torch.rand_like if "var" in name else torch.randn_like)(tensor) / (1 + (tensor.ndim == 4) * 4)
            )
    expected = model(images)
    torch.testing.assert_close(fold_norms(model)(images), expected)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())


def test_an_attention_map_lies_over_its_image_without_the_padding(trained, photos, tmp_path, cli):
    detector = Detector.load(trained, image_size=256)
    ramp = (torch.arange(32).view(1, 1, -1, 1) + 0.5).expand(1, 1, 32, 32) / 32
    attention_blocks(detector.backend)[0].weigh.register_forward_hook(lambda *_: ramp)
    first, *others = detector.attention_maps(np.zeros((50, 100, 3), np.uint8))
    assert len(others) == 2 and all(one.shape == (50, 100) for one in (first, *others))
    np.testing.assert_allclose(first[[0, -1], 0], [0.255, 0.745], atol=0.005)
    assert cli("predict", trained, photos[0], "--out", tmp_path / "out", "--attention", 3).code == 0
    assert cli("predict", trained, photos[0], "--out", tmp_path / "out", "--attention", 4).refused("1 to 3")


def test_a_video_comes_out_annotated_frame_for_frame(trained, detector, shapes, tmp_path, cli):
    with writing_video(Location.of(tmp_path / "in/clip 100%d.mp4"), 12.5, 320, 240) as add:
        for row in shapes.rows("train"):
            add(cv2.resize(decode_stored(row.image), (320, 240)))
    write(tmp_path / "in/broken.mp4", "not a video")
    outcome = cli("predict", trained, tmp_path / "in/*", "--out", tmp_path / "out", "--confidence", 0.1)
    assert "in 27 images, and skipped 1" in outcome.out
    given, drawn = (list(read_video(Location.of(tmp_path / f"{f}/clip 100%d.mp4"))) for f in ("in", "out"))
    assert [line["frame"] for line in lines(tmp_path / "out")] == list(range(27)) and drawn[-1][1:] == (26, 12.5, 27)
    assert_same_detections(lines(tmp_path / "out")[9]["detections"], detector(given[9][0], 0.1).as_json()["detections"])
    assert np.abs(drawn[9][0].astype(int) - given[9][0]).max() > 100


def test_ray_data_writes_what_one_process_finds(trained, shapes, photos, tmp_path, cli):
    write(tmp_path / "in/broken.jpg", "")
    command = ("predict", trained, tmp_path / "in", shapes.location, "--out", tmp_path / "out", "--confidence", 0.1)
    for engine in ("local", "ray"):
        assert "in 10 images, and skipped 1" in cli(*command, "--engine", engine).out
        nothing = ("predict", trained, tmp_path / "in/broken.jpg", "--out", tmp_path / "out", "--engine", engine)
        assert cli(*nothing).refused("No input could be read")  # and the results stay
    rows = {row["image"]: row for row in parquet.read_table(tmp_path / "out/detections").to_pylist()}
    assert len(rows) == 11 and rows[str(tmp_path / "in/broken.jpg")]["error"]
    for line in lines(tmp_path / "out"):
        assert_same_detections(rows[line["image"]]["detections"], line["detections"])


def test_new_results_outlive_a_failure_to_move_them_into_place(trained, photos, tmp_path, cli, monkeypatch):
    def refuse(*_):
        raise PermissionError("read-only")

    monkeypatch.setattr(Location, "move_to", refuse)
    outcome = cli("predict", trained, photos[0], "--out", tmp_path / "out", "--engine", "ray")
    assert outcome.code and "read-only" in outcome.err
    (staged,) = (tmp_path / "out").glob(".detections-*/*.parquet")
    assert parquet.read_table(staged)["image"].to_pylist() == [str(photos[0])]


def test_mlflow_serves_the_registered_model(trained, photos, tmp_path, cli):
    store = f"sqlite:///{trained.parent}/mlflow.db"
    (port,) = free_ports(1)
    env = {"MLFLOW_TRACKING_URI": store}
    run = run_at(trained).read(Result).mlflow_run_id
    register = f"import mlflow; mlflow.register_model('runs:/{run}/model', 'shapes')"
    with running(sys.executable, "-c", register, log=tmp_path / "log", env=env, cwd=tmp_path) as process:
        assert process.wait() == 0, (tmp_path / "log").read_text()
    assert cli("predict", trained, *photos, "--out", tmp_path / "out", "--confidence", 0.1).code == 0
    serve = ("mlflow", "models", "serve", "-m", "models:/shapes/1", "--env-manager", "local", "--port", port)
    with running(*serve, log=tmp_path / "log", env=env, cwd=tmp_path) as server:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/ping"), server)

        def ask(*images):
            body = {"dataframe_records": [{"image": image} for image in images], "params": {"confidence": 0.1}}
            return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60)

        served = ask(*(base64.b64encode(photo.read_bytes()).decode() for photo in photos)).json()["predictions"]
        assert ask(str(photos[0])).status_code == 400
    assert any(line["detections"] for line in served)
    for theirs, ours in zip(served, lines(tmp_path / "out"), strict=True):
        assert_same_detections(theirs["detections"], ours["detections"])
