"""What runs the network: PyTorch, ONNX Runtime or OpenVINO. Each takes the same tensor, and gives the same two."""

import threading
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from yoloformer.cores import available_cores
from yoloformer.devices import find_device
from yoloformer.errors import UserError
from yoloformer.extras import optional
from yoloformer.inference.folding import fold_norms
from yoloformer.model.files import export_format, model_file
from yoloformer.model.head import Predictions
from yoloformer.model.network import Blueprint, YoloFormer
from yoloformer.model.weights import METADATA_KEY, described, load_network, not_a_model
from yoloformer.storage import Location

CPU_BATCH, GPU_BATCH = 4, 32  # small enough to stay in a CPU's caches; large enough to fill a GPU
OUTPUTS = ["boxes", "scores"]


class Backend(Protocol):
    blueprint: Blueprint
    batch_size: int

    def __call__(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        """(images, height, width, 3) RGB bytes, to (images, rows, 4) boxes and (images, rows, classes) scores."""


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


def torch_backend(network: YoloFormer) -> "TorchBackend":
    """For a network that will only predict from now on."""
    anchors = network.head.anchors
    return (ReplayingBackend if anchors.is_cuda else TorchBackend)(fold_norms(network, sigmoid_mish=anchors.is_cpu))


def openvino_weights(file: Location) -> Location:
    return file.parent / f"{file.name.rpartition('.')[0]}.bin"


class TorchBackend:
    def __init__(self, network: YoloFormer) -> None:
        self.network, self.blueprint, self.device = network, network.blueprint, network.head.anchors.device
        self.batch_size = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH

    @torch.inference_mode()
    def __call__(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        predictions = self.network(torch.from_numpy(canvases).to(self.device))
        return predictions.boxes, predictions.scores()


class ReplayingBackend(TorchBackend):
    """One image on CUDA waits mostly for kernel launches, so they are recorded once and replayed."""

    def __init__(self, network: YoloFormer) -> None:
        super().__init__(network)
        self.recordings: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, Tensor, Predictions]] = {}
        self.lock = threading.Lock()  # every replay uses the same memory

    @torch.no_grad()
    def __call__(self, canvases: np.ndarray) -> tuple[Tensor, Tensor]:
        if len(canvases) > 1:
            return super().__call__(canvases)
        with self.lock, torch.cuda.device(self.device):
            if canvases.shape not in self.recordings:
                images, graph = torch.from_numpy(canvases).to(self.device), torch.cuda.CUDAGraph()
                self.network(images)  # cuDNN may not choose its kernels while recording
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    self.recordings[canvases.shape] = graph, images, self.network(images)
            graph, images, predictions = self.recordings[canvases.shape]
            images.copy_(torch.from_numpy(canvases))
            graph.replay()
            return predictions.boxes.clone(), predictions.scores()


class OnnxBackend:
    def __init__(self, graph: bytes, file: Location, device: str) -> None:
        runtime, cuda = optional("onnxruntime", "onnx"), "CUDAExecutionProvider"
        on_gpu = device != "cpu" and cuda in runtime.get_available_providers()
        if device not in ("auto", "cuda" if on_gpu else "cpu"):
            raise UserError(f"--device {device}: this onnxruntime cannot use it. Use --device cpu, or onnxruntime-gpu.")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = available_cores(), 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # NMS needs the cores between calls
        try:
            self.session = runtime.InferenceSession(graph, options, [cuda] * on_gpu + ["CPUExecutionProvider"])
            description = self.session.get_modelmeta().custom_metadata_map[METADATA_KEY]
        except Exception:  # its errors share no other base
            raise not_a_model(file) from None
        self.blueprint, self.batch_size = described(description, file), GPU_BATCH if on_gpu else 1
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
            self.blueprint = described(self.model.get_rt_info(METADATA_KEY).astype(str), file)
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
