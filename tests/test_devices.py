"""Devices that cannot do what is asked of them. PyTorch's answers about them are stand-ins."""

import pytest
import torch
from files import TINY
from trainers import ALONE

from yoloformer.support.devices import find_device
from yoloformer.support.errors import UserError
from yoloformer.training.distributed import ProcessGroup
from yoloformer.training.planning import choose_precision
from yoloformer.training.run import Plan

GPU = ProcessGroup(torch.device("cuda"), 1)
H100 = (9, 0)
T4 = (7, 5)


@pytest.mark.parametrize(
    ("capability", "saved", "chosen"),
    [(H100, None, "bfloat16"), (T4, None, "float16"), (T4, "bfloat16", "float16"), (H100, "float16", "float16")],
)
def test_a_resumed_run_keeps_its_precision_only_where_the_gpu_has_it(monkeypatch, capability, saved, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    plan = saved and Plan(total_steps=1, device="cuda", precision=saved, compile=False)
    assert choose_precision("auto", GPU, plan) == chosen


def test_one_worker_without_bfloat16_decides_for_all(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: H100)
    monkeypatch.setattr(ProcessGroup, "all_gather", lambda _, own: [own, False])
    assert choose_precision("auto", GPU) == "float16" and choose_precision("auto", ALONE) == "float32"
    with pytest.raises(UserError, match="Ampere"):
        choose_precision("bfloat16", GPU)


def test_a_gpu_that_pytorch_has_no_kernels_for_is_refused_by_name(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (7, 0),
        "get_device_name": "Tesla V100",
    }
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch, "ones", launch)
    with pytest.raises(UserError, match=r"Tesla V100 \(sm_70\), only for sm_75 sm_90"):
        find_device("auto")
    with pytest.raises(UserError, match="no such device"):
        find_device("cuda:1")


def test_training_on_mps_is_refused_where_its_gradients_are_wrong(shapes, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    outcome = cli("train", shapes.location, "--out", tmp_path / "run", *TINY, "--device", "auto")
    assert outcome.refused("2.9.1", "2.14 or later", "--device cpu") and not (tmp_path / "run").exists()
    assert find_device("auto").type == "mps"  # for prediction
