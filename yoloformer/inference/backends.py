"""What runs the network: PyTorch, ONNX Runtime or OpenVINO. Each takes the same tensor, and gives the same two."""

import threading
import warnings
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from yoloformer.inference.folding import fold_norms
from yoloformer.model.files import export_format, model_file, openvino_weights
from yoloformer.model.metadata import METADATA_KEY, not_a_model, spec_from_metadata
from yoloformer.model.network import YoloFormer
from yoloformer.model.spec import ModelSpec
from yoloformer.model.weights import load_network
from yoloformer.support.cores import available_cores
from yoloformer.support.devices import autocast, find_device
from yoloformer.support.errors import UserError
from yoloformer.support.extras import optional
from yoloformer.support.storage import Location

CPU_BATCH = 4  # small enough to stay in the caches
GPU_BATCH = 32
OUTPUTS = ["boxes", "scores"]
ONNX_CUDA = "CUDAExecutionProvider"
ONNX_CPU = "CPUExecutionProvider"
REPLAY_TOLERANCE = 1e-3


class Backend(Protocol):
    spec: ModelSpec
    batch_size: int

    def __call__(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        """(images, height, width, 3) RGB bytes, to boxes and scores as `YoloFormer.predict` gives them."""


def load_backend(model: Location, device: str) -> Backend:
    file = model_file(model)
    match export_format(file):
        case "onnx":
            return OnnxBackend(file.read_bytes(), file, device)
        case "openvino":
            if device not in ("auto", "cpu"):
                raise UserError(f"--device {device}: an OpenVINO export runs on the CPU. Use --device cpu.")
            if not openvino_weights(file).is_file():
                raise UserError(f"{openvino_weights(file)} is missing. Keep it beside {file.name}.")
            return OpenVinoBackend(file.read_bytes(), openvino_weights(file).read_bytes(), file)
    return torch_backend(load_network(file).to(find_device(device)))


def can_use_cuda(model: Location) -> bool:
    """Whether the model's back end, as it is installed here, would run on a GPU if it had one."""
    kind = export_format(model_file(model))
    return kind is None or (kind == "onnx" and ONNX_CUDA in optional("onnxruntime", "onnx").get_available_providers())


def torch_backend(network: YoloFormer) -> "TorchBackend":
    """For a network that will only predict from now on."""
    folded = fold_norms(network, sigmoid_mish=network.device.type == "cpu")
    return ReplayingBackend(folded) if network.device.type == "cuda" else TorchBackend(folded)


class TorchBackend:
    def __init__(self, network: YoloFormer, dtype: torch.dtype = torch.float32) -> None:
        """A narrower `dtype` is mixed precision."""
        self.network = network
        self.spec = network.spec
        self.device = network.device
        self.dtype = dtype
        self.batch_size = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH

    @torch.inference_mode()
    def __call__(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        with autocast(self.device, self.dtype):
            return self.network.predict(torch.from_numpy(canvases).to(self.device))


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    images: Tensor
    predictions: tuple[Tensor, Tensor]

    def replay(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The result holds until the next replay."""
        self.images.copy_(images)
        self.graph.replay()
        return self.predictions


class ReplayingBackend(TorchBackend):
    """One image on CUDA waits mostly for kernel launches, so they are recorded once and replayed."""

    def __init__(self, network: YoloFormer) -> None:
        super().__init__(network)
        self.recordings: dict[tuple[int, ...], Recording | None] = {}
        self.lock = threading.Lock()  # every replay uses the same memory

    @torch.no_grad()
    def __call__(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        if len(canvases) == 1:
            with self.lock, torch.cuda.device(self.device):
                if canvases.shape not in self.recordings:
                    self.recordings[canvases.shape] = self._record(torch.from_numpy(canvases).to(self.device))
                if recording := self.recordings[canvases.shape]:
                    boxes, scores = recording.replay(torch.from_numpy(canvases))
                    return boxes.clone(), scores.clone()
        return super().__call__(canvases)

    def _record(self, images: Tensor) -> Recording | None:
        """None, with a warning, unless a replay on other pixels than were recorded gives eager PyTorch's result."""
        expected = self.network.predict(images)  # first, also because cuDNN may not choose its kernels while recording
        graph = torch.cuda.CUDAGraph()
        recorded = 255 - images
        try:
            # PyTorch's own stream for recording stays on whichever GPU recorded first.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device), capture_error_mode="thread_local"):
                recording = Recording(graph, recorded, self.network.predict(recorded))
            torch.testing.assert_close(recording.replay(images), expected, rtol=REPLAY_TOLERANCE, atol=REPLAY_TOLERANCE)
        except (RuntimeError, AssertionError) as error:
            warnings.warn(f"CUDA graphs are off, since one failed its check: {error}", stacklevel=1)
            return None
        return recording


class OnnxBackend:
    def __init__(self, graph: bytes, file: Location, device: str) -> None:
        runtime = optional("onnxruntime", "onnx")
        on_gpu = device != "cpu" and can_use_cuda(file)
        if device not in ("auto", "cuda" if on_gpu else "cpu"):
            raise UserError(f"--device {device}: this onnxruntime cannot use it. Use --device cpu, or onnxruntime-gpu.")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = available_cores()
        options.log_severity_level = 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # NMS needs the cores between calls
        providers = [ONNX_CUDA, ONNX_CPU] if on_gpu else [ONNX_CPU]
        try:
            self.session = runtime.InferenceSession(graph, options, providers)
            description = self.session.get_modelmeta().custom_metadata_map[METADATA_KEY]
        except Exception:  # its errors share no other base
            raise not_a_model(file) from None
        self.spec = spec_from_metadata(description, file)
        self.batch_size = GPU_BATCH if on_gpu else 1
        # A built-in NMS would run for nothing, so it is given nothing to do.
        self.idle_nms = {item.name: np.ones(1, np.float32) for item in self.session.get_overridable_initializers()}

    def __call__(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        boxes, scores = self.session.run(OUTPUTS, {"images": canvases, **self.idle_nms})
        return torch.from_numpy(boxes), torch.from_numpy(scores)


class OpenVinoBackend:
    batch_size = 1

    def __init__(self, graph: bytes, weights: bytes, file: Location) -> None:
        self.core = optional("openvino", "openvino").Core()
        try:
            self.model = self.core.read_model(graph, weights)
            self.spec = spec_from_metadata(self.model.get_rt_info(METADATA_KEY).astype(str), file)
        except RuntimeError:
            raise not_a_model(file) from None
        self.requests: dict[tuple[int, ...], Any] = {}

    def __call__(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        if canvases.shape not in self.requests:  # a fixed shape gets faster kernels
            self.model.reshape(list(canvases.shape))
            # Left alone it computes in bfloat16 where it can, which moves boxes by whole pixels.
            settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": available_cores()}
            self.requests[canvases.shape] = self.core.compile_model(self.model, "CPU", settings).create_infer_request()
        outputs = self.requests[canvases.shape].infer(canvases)
        return torch.from_numpy(outputs["boxes"]), torch.from_numpy(outputs["scores"])
